/* The board-specific code for QEMU's nRF51. The serial link is UART0, and the clock is TIMER0 at 16 MHz. The slower
 * TIMER1 supplies the number of TIMER0's wraparounds. */
#include "qemu_board.h"

#define UART(offset) REGISTER(0x40002000 + (offset))
#define TIMER(number, offset) REGISTER(0x40008000 + 0x1000 * (number) + (offset))

enum {
    STARTRX = 0x000,
    STARTTX = 0x008,
    RXDRDY = 0x108,
    TXDRDY = 0x11c,
    INTENSET = 0x304,
    ENABLE = 0x500,
    RXD = 0x518,
    TXD = 0x51c
};
enum {
    START = 0x000,
    CAPTURE = 0x040,
    BITMODE = 0x508,
    PRESCALER = 0x510,
    CC = 0x540,
    BITMODE_32 = 3,
    MAX_PRESCALER = 9
};

void board_start(void) {
    UART(ENABLE) = 4; /* The value that means "enabled". */
    UART(INTENSET) = 1 << 2; /* Interrupt on RXDRDY. */
    UART(STARTRX) = 1;
    UART(STARTTX) = 1;
    for (int timer = 0; timer < 2; timer++) {
        TIMER(timer, BITMODE) = BITMODE_32;
        TIMER(timer, PRESCALER) = timer ? MAX_PRESCALER : 0;
        TIMER(timer, START) = 1;
    }
}

int uart_poll(void) {
    if (!UART(RXDRDY)) return -1;
    UART(RXDRDY) = 0;
    return (int)UART(RXD);
}

void uart_send(uint8_t byte) {
    UART(TXDRDY) = 0;
    UART(TXD) = byte;
    while (!UART(TXDRDY)) {}
}

static uint32_t read_elapsed_ticks(int timer) {
    static uint32_t last_counts[2];
    TIMER(timer, CAPTURE) = 1;
    uint32_t elapsed = TIMER(timer, CC) - last_counts[timer];
    last_counts[timer] += elapsed;
    return elapsed;
}

/* Returns the time since the previous call. TIMER1's count is used to extend TIMER0's count to 64 bits. */
uint64_t read_elapsed_nanoseconds(void) {
    uint64_t ticks = extend_to_64_bits(read_elapsed_ticks(0), (uint64_t)read_elapsed_ticks(1) << MAX_PRESCALER);
    return (ticks << 6) - ticks - (ticks >> 1); /* 62.5 ns per tick */
}
