/* Board support for the test firmware on the Nucleo-F446RE. The core runs at 180 MHz. The firmware communicates with
 * the host over USART2 (PA2 and PA3), which the ST-LINK exposes as a serial port. */
#include "stm32.h"

#define RCC_CR REGISTER(0x40023800)
#define RCC_PLLCFGR REGISTER(0x40023804)
#define RCC_CFGR REGISTER(0x40023808)
#define RCC_AHB1ENR REGISTER(0x40023830)
#define RCC_APB1ENR REGISTER(0x40023840)
#define PWR_CR REGISTER(0x40007000)
#define PWR_CSR REGISTER(0x40007004)
#define FLASH_ACR REGISTER(0x40023c00)
#define GPIOA 0x40020000
#define USART_SR REGISTER(0x40004400)
#define USART_DR REGISTER(0x40004404)
#define USART_BRR REGISTER(0x40004408)
#define USART_CR1 REGISTER(0x4000440c)

#define CORE_HZ 180000000
#define APB1_HZ (CORE_HZ / 4)

enum { HSEON = 1 << 16, HSERDY = 1 << 17, HSEBYP = 1 << 18, PLLON = 1 << 24, PLLRDY = 1 << 25, PLLSRC_HSE = 1 << 22 };
enum { SW_PLL = 2, SWS_PLL = 2 << 2, APB1_BY_4 = 5 << 10, APB2_BY_2 = 4 << 13 };
enum { GPIOAEN = 1, USART2EN = 1 << 17, PWREN = 1 << 28 };
enum { VOS_SCALE_1 = 3 << 14, OVERDRIVE = 1 << 16, OVERDRIVE_SWITCH = 1 << 17 };
enum { FIVE_WAIT_STATES = 5, PREFETCH = 1 << 8, INSTRUCTION_CACHE = 1 << 9, DATA_CACHE = 1 << 10 };
enum { RE = 1 << 2, TE = 1 << 3, UE = 1 << 13 };

static void start_clocks(void) {
    enable_clock(&RCC_APB1ENR, PWREN);
    PWR_CR |= VOS_SCALE_1;
    /* The PLL source is the ST-LINK's 8 MHz clock, or the 16 MHz HSI if the board does not route that clock. PLLM (4 or
     * 8) divides the source down to 2 MHz. */
    RCC_CR |= HSEBYP;
    RCC_CR |= HSEON;
    const uint32_t source = poll_until_set(&RCC_CR, HSERDY) ? PLLSRC_HSE | 4 : 8;
    /* PLLN = 180 and PLLP = 2. The Q and R outputs are unused, but their dividers must be valid. */
    RCC_PLLCFGR = source | 180 << 6 | 8 << 24 | 2 << 28;
    RCC_CR |= PLLON;
    PWR_CR |= OVERDRIVE;
    wait_until_set(&PWR_CSR, OVERDRIVE);
    PWR_CR |= OVERDRIVE_SWITCH;
    wait_until_set(&PWR_CSR, OVERDRIVE_SWITCH);
    FLASH_ACR = FIVE_WAIT_STATES | PREFETCH | INSTRUCTION_CACHE | DATA_CACHE;
    wait_until_set(&FLASH_ACR, FIVE_WAIT_STATES);
    wait_until_set(&RCC_CR, PLLRDY);
    RCC_CFGR = APB1_BY_4 | APB2_BY_2;
    RCC_CFGR |= SW_PLL;
    wait_until_set(&RCC_CFGR, SWS_PLL);
}

/* The port_* functions are the board interface that the test firmware calls (see port.h). */
void port_write(const uint8_t *bytes, size_t count) { usart_write(&USART_SR, &USART_DR, bytes, count); }

/* cycles() returns the DWT cycle count, extended to 64 bits. */
uint64_t port_clock(void) { return cycles(); }

uint32_t port_clock_rate(void) { return CORE_HZ; }

int main(void) {
    start_clocks();
    enable_clock(&RCC_AHB1ENR, GPIOAEN);
    enable_clock(&RCC_APB1ENR, USART2EN);
    /* give_pin_to configures a GPIO pin for an alternate function. */
    give_pin_to(GPIOA, 2, AF_USART);
    give_pin_to(GPIOA, 3, AF_USART);
    USART_BRR = (APB1_HZ + BAUD / 2) / BAUD;
    USART_CR1 = UE | TE | RE;
    /* serve_usart reads the status register and then the data register. That sequence also clears an overrun. */
    serve_usart(&USART_SR, &USART_DR);
}
