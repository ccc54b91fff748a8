/* Classifies camera frames and prints one result line per frame.
 *
 * The generated harness_settings.h defines the HARNESS_* macros, MODEL and MODEL_MACRO. The last two add the model's
 * name as a prefix: by default, MODEL(x) is model_x and MODEL_MACRO(X) is MODEL_X. */
#include <ctype.h>
#include <stdlib.h>

#include "executable.h"

#if HARNESS_TAKES_PIXELS

/* CERTAIN is the probability 1.0 in fixed point. */
static double get_probability_as_double(int index) { return (double)MODEL(probability)(index) / MODEL_MACRO(CERTAIN); }

static void print_scores(const char *separator) {
    const HARNESS_SCORE *scores = MODEL(output)(0);
    for (int index = 0; index < MODEL_MACRO(SCORES); index++)
        printf("%s%g", index ? separator : "", (double)scores[index]);
}

/* Prints the class index, its label and the raw scores, separated by tabs. If the model has out-of-distribution
 * detection, also prints the probability, and "known" or "unknown". MODEL(known) returns 1 for an in-distribution
 * image, 0 for an out-of-distribution image, and a negative value if the model has no such detection. If the
 * model has thresholds, a last field follows: "accepted" or "rejected". */
static void print_columns(int best_index) {
    printf("%d\t%s\t", best_index, MODEL(label)(best_index) ? MODEL(label)(best_index) : "");
    print_scores(" ");
    if (MODEL(known)() >= 0 || MODEL_MACRO(HAS_THRESHOLDS))
        printf("\t%.4f\t%s", get_probability_as_double(best_index), MODEL(known)() ? "known" : "unknown");
    if (MODEL_MACRO(HAS_THRESHOLDS)) printf("\t%s", MODEL(accepted)() ? "accepted" : "rejected");
}

static void print_json_string(const char *text) {
    putchar('"');
    for (; *text; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\') printf("\\u%04x", *text);
        else putchar(*text);
    }
    putchar('"');
}

static void print_json(int best_index) {
    static unsigned long frame_index;
    printf("{\"frame\": %lu, \"class\": ", frame_index++);
    if (best_index >= 0) printf("%d", best_index);
    else printf("null");
    printf(", \"label\": ");
    if (MODEL(label)(best_index)) print_json_string(MODEL(label)(best_index));
    else printf("null");
    if (MODEL(probability)(best_index) >= 0)
        printf(", \"probability\": %.4f", get_probability_as_double(best_index));
    else printf(", \"probability\": null");
    printf(", \"known\": %s", MODEL(known)() < 0 ? "null" : MODEL(known)() ? "true" : "false");
    if (MODEL_MACRO(HAS_THRESHOLDS)) printf(", \"accepted\": %s", MODEL(accepted)() ? "true" : "false");
    printf(", \"scores\": [");
    print_scores(", ");
    printf("]}");
}

/* Classifies one frame, or every frame if `until_end` is set. Returns whether a frame was read. */
static int classify_frames(FILE *file, const char *name, const frame_layout *layout, int until_end, int as_json) {
    uint8_t *frame = allocate_or_exit(layout->bytes);
    uint32_t *workspace = allocate_or_exit(
        sizeof *workspace * MODEL_MACRO(CAMERA_WORKSPACE_WORDS)((size_t)layout->width, MODEL_MACRO(WIDTH)));
    int has_frame = 0;
    for (; (until_end || !has_frame) && read_frame(file, name, layout, frame); has_frame = 1) {
        const int status =
            MODEL(camera_classify)(layout->format, frame, layout->width, layout->height, layout->stride, workspace);
        if (status < 0) exit_with_error(name, "the engine failed");
        (as_json ? print_json : print_columns)(MODEL(best_class)());
        putchar('\n');
        if (fflush(stdout)) exit_with_error("standard output", NULL);
    }
    free(frame);
    free(workspace);
    return has_frame;
}

#else

static int classify_frames(FILE *file, const char *name, const frame_layout *layout, int until_end, int as_json) {
    (void)file, (void)layout, (void)until_end, (void)as_json;
    exit_with_error(name, "the model's input is not an image, or the firmware was generated without --normalize");
}

#endif

static int peek_char(FILE *file) { return ungetc(getc(file), file); }

void classify_ppm(FILE *file, const char *name, int as_json) {
    do {
        const frame_layout layout = read_ppm_header(file, name);
        if (!classify_frames(file, name, &layout, 0, as_json)) exit_with_error(name, "the frame is truncated");
        while (isspace(peek_char(file))) getc(file);
    } while (peek_char(file) != EOF);
}

void classify_raw(const frame_layout *layout, int as_json) {
    classify_frames(stdin, "standard input", layout, 1, as_json);
}
