/* The main function for QEMU boards, and the port_* functions that the harness needs from a board. The harness is the
 * device's side of the serial test protocol. The protocol runs over the emulated UART by default. If QEMU's loader has
 * set boot_word (the first word of RAM) to USE_SEMIHOSTING, the protocol runs over semihosting, which is much
 * faster. */
#include "qemu_board.h"

#define USE_SEMIHOSTING 0x53454d49u

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18, OPEN_TO_READ = 0, OPEN_TO_WRITE = 4 };

static uintptr_t stdout_handle;

static uintptr_t call_semihosting(uintptr_t operation, uintptr_t argument0, uintptr_t argument1, uintptr_t argument2) {
    const uintptr_t arguments[3] = {argument0, argument1, argument2};
    register uintptr_t r0 __asm__("r0") = operation;
    register const uintptr_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

void port_write(const uint8_t *bytes, size_t count) {
    if (boot_word == USE_SEMIHOSTING) call_semihosting(SYS_WRITE, stdout_handle, (uintptr_t)bytes, count);
    else while (count--) uart_send(*bytes++);
}

/* Under -icount, each instruction takes 2^ICOUNT_SHIFT ns of emulated time. */
uint64_t port_clock(void) {
    static uint64_t instructions;
    return instructions += (read_elapsed_nanoseconds() + (1u << ICOUNT_SHIFT >> 1)) >> ICOUNT_SHIFT;
}

/* A rate of 0 tells the host that port_clock counts instructions. */
uint32_t port_clock_rate(void) { return 0; }

static void serve_semihosting(void) {
    static uint8_t bytes[256];
    /* ":tt" is the semihosting name of the host's console, and 3 is the length of that name. */
    uintptr_t stdin_handle = call_semihosting(SYS_OPEN, (uintptr_t)":tt", OPEN_TO_READ, 3);
    stdout_handle = call_semihosting(SYS_OPEN, (uintptr_t)":tt", OPEN_TO_WRITE, 3);
    for (uintptr_t unread_count;
         (unread_count = call_semihosting(SYS_READ, stdin_handle, (uintptr_t)bytes, sizeof bytes)) < sizeof bytes;)
        harness_receive(bytes, sizeof bytes - unread_count);
    call_semihosting(SYS_EXIT, 0, 0, 0);
}

int main(void) {
    board_start();
    if (boot_word == USE_SEMIHOSTING) serve_semihosting();
    enable_wake_up(UART_INTERRUPT);
    for (;;) {
        clear_wake_up(UART_INTERRUPT);
        int received = uart_poll();
        uint8_t byte = (uint8_t)received;
        if (received < 0) wait_for_wake_up();
        else harness_receive(&byte, 1);
    }
}
