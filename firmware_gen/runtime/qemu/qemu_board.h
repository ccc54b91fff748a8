/* The interface between qemu_main.c and the support code of a QEMU-only board.
 *
 * The board's TOML file must list UART_INTERRUPT, the UART's IRQ number, in `defines`. The macro ICOUNT_SHIFT (QEMU's
 * `-icount shift`) comes from that file's `qemu` table. Users' code for their own boards depends on the names in this
 * header, so the names must not change. */
#ifndef QEMU_BOARD_H
#define QEMU_BOARD_H

#include "cortex_m.h"

/* Initializes the board's peripherals. */
void board_start(void);

/* Returns the next received byte, or -1 if there is none. Also clears the UART's interrupt. */
int uart_poll(void);
void uart_send(uint8_t byte);

/* Returns the emulated time since the previous call, with an error of less than one instruction's duration. This
 * function must execute the same number of instructions in every call. */
uint64_t read_elapsed_nanoseconds(void);

/* Extends the 32-bit count `ticks` to 64 bits. `estimate` is a 64-bit approximation of that count from a slower
 * counter, and determines how often `ticks` has wrapped around. */
static inline uint64_t extend_to_64_bits(uint32_t ticks, uint64_t estimate) {
    return estimate + (uint64_t)(int64_t)(int32_t)(ticks - (uint32_t)estimate);
}

#endif
