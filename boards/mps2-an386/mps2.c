/* The serial link and the clock of Arm's MPS2 and MPS3 boards in QEMU: a CMSDK UART, and the counters of the FPGA's
 * I/O block. board.toml defines UART, FPGAIO and COUNTER_HZ. */
#include "qemu_board.h"

#define UART_DATA REGISTER(UART + 0x00)
#define UART_STATE REGISTER(UART + 0x04)
#define UART_CONTROL REGISTER(UART + 0x08)
#define UART_CLEAR_INTERRUPT REGISTER(UART + 0x0c)
#define UART_BAUD_DIVIDER REGISTER(UART + 0x10)
#define CENTISECONDS REGISTER(FPGAIO + 0x14)
#define COUNTER REGISTER(FPGAIO + 0x18)

enum { TX_FULL = 1, RX_FULL = 2, TX_ENABLE = 1, RX_ENABLE = 2, RX_INTERRUPT_ENABLE = 8, RX_INTERRUPT = 2 };

void board_start(void) {
    UART_BAUD_DIVIDER = 16;
    UART_CONTROL = TX_ENABLE | RX_ENABLE | RX_INTERRUPT_ENABLE;
    /* QEMU polls its input again only after the data register has been read. */
    (void)UART_DATA;
}

int uart_poll(void) {
    UART_CLEAR_INTERRUPT = RX_INTERRUPT;
    return UART_STATE & RX_FULL ? (int)UART_DATA : -1;
}

void uart_send(uint8_t byte) {
    while (UART_STATE & TX_FULL) {}
    UART_DATA = byte;
}

/* Returns the time since the previous call. The 32-bit COUNTER may have wrapped around several times in that interval,
 * so `extend_to_64_bits` infers the number of wraparounds from the slower centisecond counter. */
uint64_t read_elapsed_nanoseconds(void) {
    static uint32_t last_ticks, last_centiseconds;
    uint32_t ticks = COUNTER - last_ticks, centiseconds = CENTISECONDS - last_centiseconds;
    last_ticks += ticks;
    last_centiseconds += centiseconds;
    return extend_to_64_bits(ticks, (uint64_t)centiseconds * (COUNTER_HZ / 100)) * (1000000000 / COUNTER_HZ);
}
