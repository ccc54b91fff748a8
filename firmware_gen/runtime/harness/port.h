/* The interface between the harness and a port. The harness is the firmware code that serves the host's requests over
 * a serial link, and it implements the harness_* functions. A port is the board-specific code, and it implements the
 * port_* functions. */
#ifndef PORT_H
#define PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The port's main loop passes every byte that it receives from the host to this function. */
void harness_receive(const uint8_t *bytes, size_t count);

/* Describes a board's camera, for `firmware_gen capture`. */
typedef struct {
    /* `format` is a pixel format constant from the generated camera header, and `bytes` is the size of a frame. */
    uint32_t format, width, height, stride, bytes;
    /* Captures a frame, which must stay valid until the next call. Returns NULL on failure. */
    const uint8_t *(*grab)(void);
} harness_camera;

/* Registers the board's camera. `camera` must stay valid while the harness runs. */
void harness_use_camera(const harness_camera *camera);

/* Resets the harness: discards any partly received model input and any captured frame. Call this before your own code
 * uses the model or the camera. If an image transfer was in progress, the host restarts that transfer. */
void harness_forget(void);

/* Mbed's GPIO HAL also defines port_write, so Mbed builds rename the function that is declared below. */
#ifdef __MBED__
#define port_write harness_port_write
#endif
/* Transmits `count` bytes to the host. */
void port_write(const uint8_t *bytes, size_t count);

/* Returns a tick count. The harness uses only the difference between the readings before and after a computation. */
uint64_t port_clock(void);

/* Returns the ticks per second of port_clock(), or 0 if port_clock() counts an emulator's instructions. */
uint32_t port_clock_rate(void);

/* Returns the stack's high-water mark in bytes, or 0 if the port does not measure it. */
uint32_t port_stack_used(void);

#ifdef __cplusplus
}
#endif

#endif
