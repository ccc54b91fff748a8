/* Registers standard input as the camera from which `firmware_gen capture` requests frames.
 * A thread reads frames continuously and discards those that were not requested, so a captured frame is never stale. */
#include <pthread.h>
#include <string.h>

#include "executable.h"
#include "port.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t frame_read = PTHREAD_COND_INITIALIZER;
static frame_layout layout;
static uint8_t *captured_frame;
static int is_requested, is_at_end;

static void *read_frames(void *frame) {
    for (int has_frame = 1; has_frame;) {
        has_frame = read_frame(stdin, "standard input", &layout, frame);
        pthread_mutex_lock(&lock);
        if (has_frame && is_requested) memcpy(captured_frame, frame, layout.bytes), is_requested = 0;
        is_at_end = !has_frame;
        pthread_cond_signal(&frame_read);
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static const uint8_t *grab_frame(void) {
    pthread_mutex_lock(&lock);
    for (is_requested = 1; is_requested && !is_at_end;) pthread_cond_wait(&frame_read, &lock);
    const uint8_t *frame = is_requested ? NULL : captured_frame;
    pthread_mutex_unlock(&lock);
    return frame;
}

void start_stdin_camera(const frame_layout *stream_layout) {
    static harness_camera camera;
    pthread_t reader_thread;
    layout = *stream_layout;
    captured_frame = allocate_or_exit(layout.bytes);
    camera = (harness_camera){layout.format, (uint32_t)layout.width, (uint32_t)layout.height,
                              (uint32_t)layout.stride, (uint32_t)layout.bytes, grab_frame};
    harness_use_camera(&camera);
    if (pthread_create(&reader_thread, NULL, read_frames, allocate_or_exit(layout.bytes)))
        exit_with_error("standard input", "cannot start the reader thread");
}
