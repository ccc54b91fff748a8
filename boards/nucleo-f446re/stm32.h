/* Register helpers shared by the support code of the STM32 boards. Users' code for their own boards depends on these
 * names, so the names must not change. */
#ifndef STM32_H
#define STM32_H

#include "cortex_m.h"

/* The timeout of poll_until_set, in polls. An external oscillator may take 2 ms to start. At the clock rate after
 * reset, this timeout is several times as long. */
#define OSCILLATOR_POLLS 200000

static inline void wait_until_set(const volatile uint32_t *reg, uint32_t bits) {
    while ((*reg & bits) != bits) {}
}

/* Polls `reg` until all of `bits` are set. Returns 1, or 0 on timeout. */
static inline int poll_until_set(const volatile uint32_t *reg, uint32_t bits) {
    for (int poll_count = 0; poll_count < OSCILLATOR_POLLS; poll_count++)
        if ((*reg & bits) == bits) return 1;
    return 0;
}

/* The peripheral is not accessible until a few cycles after its clock is enabled. The read-back provides that delay. */
static inline void enable_clock(volatile uint32_t *reg, uint32_t bit) {
    *reg |= bit;
    (void)*reg;
}

static inline void set_field(uintptr_t address, int shift, uint32_t mask, uint32_t value) {
    REGISTER(address) = (REGISTER(address) & ~(mask << shift)) | value << shift;
}

enum { AF_USART = 7 };

/* Configures a GPIO pin for alternate function number `function`, with a pull-up. */
static inline void give_pin_to(uintptr_t gpio, int pin, uint32_t function) {
    enum { MODER = 0x00, PUPDR = 0x0c, AFR = 0x20, ALTERNATE = 2, PULL_UP = 1 };
    set_field(gpio + AFR + pin / 8 * 4, pin % 8 * 4, 15, function);
    set_field(gpio + PUPDR, 2 * pin, 3, PULL_UP);
    set_field(gpio + MODER, 2 * pin, 3, ALTERNATE);
}

/* These flags have the same bit positions in the status registers of both USART versions (SR and ISR). */
enum { RXNE = 1 << 5, TXE = 1 << 7 };

static inline void usart_write(const volatile uint32_t *status, volatile uint32_t *data, const uint8_t *bytes,
                               size_t count) {
    for (; count; count--) {
        wait_until_set(status, TXE);
        *data = *bytes++;
    }
}

/* Passes every received byte to the harness, which is the device's side of the serial test protocol. */
static inline __attribute__((noreturn)) void serve_usart(const volatile uint32_t *status,
                                                         const volatile uint32_t *data) {
    for (;;) {
        wait_until_set(status, RXNE);
        const uint8_t byte = (uint8_t)*data;
        harness_receive(&byte, 1);
    }
}

#endif
