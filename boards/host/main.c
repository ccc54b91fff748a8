/* The command-line interface of the executable for a Raspberry Pi or the host. The executable either classifies images
 * or runs the harness, which serves the requests of `firmware_gen verify`, `run`, `profile` and `capture`. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#endif

#include "executable.h"

static const char usage[] =
    "usage: firmware IMAGE.ppm...          classify binary PPM or PGM files; - is standard input\n"
    "       firmware --raw WxH [FORMAT]    classify frames on standard input: rgb888 (default),\n"
    "                                      rgb565, rgb565be, yuyv, uyvy, yuv420 or grey\n"
    "       firmware --serial DEVICE       serve the harness on a serial device,\n"
    "       firmware --tcp [ADDRESS:]PORT  on TCP (ADDRESS defaults to loopback),\n"
    "       firmware --stdio               or on standard input and output\n"
    "  --json           print each result as a line of JSON\n"
    "  --stride BYTES   with --raw: the distance between the starts of consecutive rows\n"
    "  With --serial or --tcp, --raw supplies the frames for `firmware_gen capture`.\n";

typedef struct {
    const char *size, *format, *stride, *serial, *tcp;
    int use_stdio, as_json;
    /* The indices in argv of the file arguments. */
    int *file_indices, file_count;
} cli_options;

void exit_with_error(const char *subject, const char *reason) {
    fprintf(stderr, "%s: %s\n", subject, reason ? reason : strerror(errno));
    exit(2);
}

void *allocate_or_exit(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) exit_with_error("memory", NULL);
    return memory;
}

static __attribute__((noreturn)) void exit_with_usage(int status) {
    fputs(usage, stderr);
    exit(status);
}

static cli_options parse_options(int argc, char **argv) {
    cli_options options = {.file_indices = allocate_or_exit(sizeof(int) * (size_t)argc)};
    for (int index = 1; index < argc; index++) {
        const char *argument = argv[index], *next_argument = argv[index + 1];
        if (argument[0] != '-' || !argument[1]) options.file_indices[options.file_count++] = index;
        else if (!strcmp(argument, "--json")) options.as_json = 1;
        else if (!strcmp(argument, "--stdio")) options.use_stdio = 1;
        else if (next_argument && !strcmp(argument, "--serial")) options.serial = argv[++index];
        else if (next_argument && !strcmp(argument, "--tcp")) options.tcp = argv[++index];
        else if (next_argument && !strcmp(argument, "--stride")) options.stride = argv[++index];
        else if (next_argument && !strcmp(argument, "--raw")) {
            options.size = argv[++index];
            if (index + 1 < argc && argv[index + 1][0] != '-') options.format = argv[++index];
        } else exit_with_usage(strcmp(argument, "--help") ? 2 : 0);
    }
    /* Exactly one mode must be selected. --raw counts as a mode only without --serial and --tcp. */
    const int link_count = !!options.serial + !!options.tcp;
    const int mode_count = !!options.file_count + options.use_stdio + (link_count ? link_count : !!options.size);
    if (mode_count != 1 || (options.stride && !options.size)) exit_with_usage(2);
    return options;
}

static FILE *open_file_argument(char **argv, int index) {
#ifdef _WIN32
    /* argv has lost any character that is not in the system code page, so read the UTF-16 command line. */
    int argc;
    wchar_t **wide_argv = CommandLineToArgvW(GetCommandLineW(), &argc);
    FILE *file = _wfopen(wide_argv[index], L"rb");
    LocalFree(wide_argv);
    (void)argv;
    return file;
#else
    return fopen(argv[index], "rb");
#endif
}

static void classify_files(const cli_options *options, char **argv) {
    for (int index = 0; index < options->file_count; index++) {
        const char *path = argv[options->file_indices[index]];
        FILE *file = strcmp(path, "-") ? open_file_argument(argv, options->file_indices[index]) : stdin;
        if (!file) exit_with_error(path, NULL);
        classify_ppm(file, path, options->as_json);
        if (file != stdin) fclose(file);
    }
}

int main(int argc, char **argv) {
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    const cli_options options = parse_options(argc, argv);
    if (options.size) {
        const frame_layout layout = parse_raw_layout(options.size, options.format, options.stride);
        if (options.serial || options.tcp) start_stdin_camera(&layout);
        else classify_raw(&layout, options.as_json);
    }
    if (options.serial) serve_serial(options.serial);
    if (options.tcp) serve_tcp(options.tcp);
    if (options.use_stdio) serve_standard_streams();
    classify_files(&options, argv);
    free(options.file_indices);
    return 0;
}
