/* The vector table and the reset handler. The stack is at the bottom of RAM, so a stack overflow faults instead of
 * corrupting data. */
#include "cortex_m.h"

/* The unused stack is filled with this arbitrary pattern, so that port_stack_used can find the high-water mark. */
#define STACK_PAINT 0x5ac35ac3u
#define CPACR REGISTER(0xe000ed88)
#define AIRCR REGISTER(0xe000ed0c)

extern uint32_t stack_limit[], stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];
extern void (*const constructors_start[])(void), (*const constructors_end[])(void);
int main(void);
void reset(void);

/* Requests a system reset, so that the host detects the fault as a reset instead of timing out. */
static void handle_fault(void) {
    AIRCR = 0x05fa0004; /* VECTKEY | SYSRESETREQ */
    for (;;) {}
}

void reset(void) {
    uint32_t *stack;
    __asm__ volatile("cpsid i\nmov %0, sp" : "=r"(stack));
#if __ARM_ARCH_ISA_THUMB >= 2
    /* Enable the FPU and Helium, which a linked library may use even in a soft-float build. A core with neither
     * ignores this write. */
    CPACR |= 0xfu << 20;
    synchronize_pipeline();
#endif
    /* volatile keeps these loops from becoming library calls, which would use the stack during the fill. */
    for (volatile uint32_t *word = stack_limit; word < stack; word++) *word = STACK_PAINT;
    for (volatile uint32_t *word = data_start, *source = data_image; word < data_end;) *word++ = *source++;
    for (volatile uint32_t *word = bss_start; word < bss_end;) *word++ = 0;
    for (void (*const *constructor)(void) = constructors_start; constructor < constructors_end;) (*constructor++)();
    main();
    handle_fault();
}

/* Returns the stack's high-water mark in bytes: the extent of the words that no longer hold STACK_PAINT. */
uint32_t port_stack_used(void) {
    const uint32_t *word = stack_limit;
    while (word < stack_top && *word == STACK_PAINT) word++;
    return (uint32_t)((uintptr_t)stack_top - (uintptr_t)word);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[6])(void);
} vectors = {stack_top, {reset, handle_fault, handle_fault, handle_fault, handle_fault, handle_fault}};
