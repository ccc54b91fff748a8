/* Board support for the Nucleo-L4R5ZI: its clock setup and the functions of port.h. The core runs at 120 MHz. The
 * serial link to the host uses LPUART1 on pins PG7 and PG8. The ST-LINK exposes that UART as a serial port. */
#include "stm32.h"

#define RCC_CR REGISTER(0x40021000)
#define RCC_CFGR REGISTER(0x40021008)
#define RCC_PLLCFGR REGISTER(0x4002100c)
#define RCC_AHB2ENR REGISTER(0x4002104c)
#define RCC_APB1ENR1 REGISTER(0x40021058)
#define RCC_APB1ENR2 REGISTER(0x4002105c)
#define PWR_CR2 REGISTER(0x40007004)
#define PWR_CR5 REGISTER(0x40007080)
#define FLASH_ACR REGISTER(0x40022000)
#define GPIOG 0x48001800
#define LPUART_CR1 REGISTER(0x40008000)
#define LPUART_CR3 REGISTER(0x40008008)
#define LPUART_BRR REGISTER(0x4000800c)
#define LPUART_ISR REGISTER(0x4000801c)
#define LPUART_RDR REGISTER(0x40008024)
#define LPUART_TDR REGISTER(0x40008028)

#define CORE_HZ 120000000

enum { HSION = 1 << 8, HSIRDY = 1 << 10, PLLON = 1 << 24, PLLRDY = 1 << 25, PLLSRC_HSI = 2, PLLREN = 1 << 24 };
enum { SW_PLL = 3, SWS_PLL = 3 << 2, AHB_BY_2 = 8 << 4 };
enum { GPIOGEN = 1 << 6, PWREN = 1 << 28, LPUART1EN = 1, AF_LPUART = 8 };
/* IOSV declares that VDDIO2, the supply of pins PG2-PG15, is valid. Clearing R1MODE selects the regulator's boost mode,
 * which is needed above 80 MHz. */
enum { IOSV = 1 << 9, R1MODE = 1 << 8 };
enum { FIVE_WAIT_STATES = 5, PREFETCH = 1 << 8, INSTRUCTION_CACHE = 1 << 9, DATA_CACHE = 1 << 10 };
enum { UE = 1, RE = 1 << 2, TE = 1 << 3, OVRDIS = 1 << 12 };

static void start_clocks(void) {
    enable_clock(&RCC_APB1ENR1, PWREN);
    PWR_CR5 &= ~(uint32_t)R1MODE;
    FLASH_ACR = FIVE_WAIT_STATES | PREFETCH | INSTRUCTION_CACHE | DATA_CACHE;
    wait_until_set(&FLASH_ACR, FIVE_WAIT_STATES);
    RCC_CR |= HSION;
    wait_until_set(&RCC_CR, HSIRDY);
    /* 16 MHz HSI / 4 * 60 / 2 = 120 MHz. */
    RCC_PLLCFGR = PLLSRC_HSI | (4 - 1) << 4 | 60 << 8 | PLLREN;
    RCC_CR |= PLLON;
    wait_until_set(&RCC_CR, PLLRDY);
    /* When switching to more than 80 MHz, the core must first run at half speed for 1 microsecond. */
    RCC_CFGR = AHB_BY_2;
    RCC_CFGR |= SW_PLL;
    wait_until_set(&RCC_CFGR, SWS_PLL);
    for (int reads = 0; reads < CORE_HZ / 1000000; reads++) (void)RCC_CFGR;
    RCC_CFGR &= ~(uint32_t)AHB_BY_2;
}

void port_write(const uint8_t *bytes, size_t count) { usart_write(&LPUART_ISR, &LPUART_TDR, bytes, count); }

/* cycles() reads the DWT cycle counter, extended to 64 bits. */
uint64_t port_clock(void) { return cycles(); }

uint32_t port_clock_rate(void) { return CORE_HZ; }

int main(void) {
    start_clocks();
    PWR_CR2 |= IOSV;
    enable_clock(&RCC_AHB2ENR, GPIOGEN);
    enable_clock(&RCC_APB1ENR2, LPUART1EN);
    /* give_pin_to selects a pin's alternate function. */
    give_pin_to(GPIOG, 7, AF_LPUART);
    give_pin_to(GPIOG, 8, AF_LPUART);
    LPUART_BRR = (uint32_t)((256ull * CORE_HZ + BAUD / 2) / BAUD);
    LPUART_CR3 = OVRDIS;
    LPUART_CR1 = UE | TE | RE;
    serve_usart(&LPUART_ISR, &LPUART_RDR);
}
