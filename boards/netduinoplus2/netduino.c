/* Implements qemu_board.h for QEMU's STM32F405, with USART1 as the serial link and TIM2 as the clock. In QEMU, TIM2
 * counts at 1 GHz. QEMU models neither the clock tree nor the pins, so they need no setup. */
#include "qemu_board.h"

#define USART_SR REGISTER(0x40011000)
#define USART_DR REGISTER(0x40011004)
#define USART_CR1 REGISTER(0x4001100c)
#define TIM2_CR1 REGISTER(0x40000000)
#define TIM2_CNT REGISTER(0x40000024)

enum { RXNE = 1 << 5, TXE = 1 << 7, RE = 1 << 2, TE = 1 << 3, RXNEIE = 1 << 5, UE = 1 << 13, CEN = 1 };

void board_start(void) {
    USART_CR1 = UE | TE | RE | RXNEIE;
    TIM2_CR1 = CEN;
}

int uart_poll(void) { return USART_SR & RXNE ? (int)(USART_DR & 255) : -1; }

void uart_send(uint8_t byte) {
    while (!(USART_SR & TXE)) {}
    USART_DR = byte;
}

/* Returns the emulated time since the previous call. */
uint64_t read_elapsed_nanoseconds(void) {
    static uint32_t last_count;
    uint32_t elapsed = TIM2_CNT - last_count;
    last_count += elapsed;
    return elapsed;
}
