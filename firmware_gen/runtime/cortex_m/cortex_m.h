/* Core register access for bare-metal Cortex-M ports. A port is the board-specific code that defines main and
 * implements port.h. Do not rename anything in this header, because users' own ports depend on the names. */
#ifndef CORTEX_M_H
#define CORTEX_M_H

#include "port.h"

#define REGISTER(address) (*(volatile uint32_t *)(uintptr_t)(address))

/* The first word of RAM. The startup code does not initialize it, so an emulator's loader can pass a value in it. */
extern volatile uint32_t boot_word;

/* Interrupts stay masked, so no handler ever runs. An interrupt that is enabled in the NVIC still wakes the core
 * from WFI. enable_wake_up writes NVIC_ISER, and clear_wake_up writes NVIC_ICPR. */
static inline void enable_wake_up(int interrupt) { REGISTER(0xe000e100 + interrupt / 32 * 4) = 1u << interrupt % 32; }
static inline void clear_wake_up(int interrupt) { REGISTER(0xe000e280 + interrupt / 32 * 4) = 1u << interrupt % 32; }
static inline void wait_for_wake_up(void) { __asm__ volatile("wfi" : : : "memory"); }

/* A data barrier and an instruction barrier, so that a write to a system register takes effect. */
static inline void synchronize_pipeline(void) { __asm__ volatile("dsb\nisb" : : : "memory"); }

/* Enables the DWT cycle counter, which needs a Cortex-M3 or later. */
static inline void start_counting_cycles(void) {
    enum { DWT_ON = 1 << 24, COUNTER_ON = 1 };
    volatile uint32_t *const demcr = &REGISTER(0xe000edfc), *const dwt_control = &REGISTER(0xe0001000);
    if (*demcr & DWT_ON && *dwt_control & COUNTER_ON) return;
    *demcr |= DWT_ON;
    REGISTER(0xe0001fb0) = 0xc5acce55; /* Unlock the DWT. The Cortex-M7 requires this. */
    *dwt_control |= COUNTER_ON;
}

/* Returns the cycle count, extended to 64 bits. Consecutive calls must be less than 2^32 cycles apart. */
static inline uint64_t cycles(void) {
    static uint64_t total;
    /* A debugger can stop the counter at any time. pyOCD does so when it disconnects after flashing. */
    start_counting_cycles();
    return total += (uint32_t)(REGISTER(0xe0001004) /* DWT_CYCCNT */ - (uint32_t)total);
}

static inline void enable_m7_caches(void) {
    enum { DATA = 1 << 16, INSTRUCTIONS = 1 << 17 };
    volatile uint32_t *const control = &REGISTER(0xe000ed14); /* CCR */
    if (*control & DATA) return;
    /* Both caches have undefined contents after reset. The 4-way data cache is invalidated by set and way. */
    REGISTER(0xe000ef50) = 0; /* ICIALLU: invalidate the instruction cache. */
    REGISTER(0xe000ed84) = 0; /* CSSELR: select the data cache. */
    synchronize_pipeline();
    /* CCSIDR holds the number of sets. DCISW takes the way in bits 31:30, and the set from bit 5. */
    for (uint32_t sets = (REGISTER(0xe000ed80) >> 13 & 0x7fff) + 1, line = 0; line < 4 * sets; line++)
        REGISTER(0xe000ef60) = line << 30 | line / 4 << 5;
    synchronize_pipeline();
    *control |= DATA | INSTRUCTIONS;
    synchronize_pipeline();
}

#endif
