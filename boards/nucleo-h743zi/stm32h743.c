/* The board-specific code (the port) of the Nucleo-H743ZI and ZI2. The core runs at 400 MHz, which every chip revision
 * supports. The serial link to the host is USART3 on PD8 and PD9. */
#include "stm32.h"

#define RCC_CR REGISTER(0x58024400)
#define RCC_CFGR REGISTER(0x58024410)
#define RCC_D1CFGR REGISTER(0x58024418)
#define RCC_D2CFGR REGISTER(0x5802441c)
#define RCC_D3CFGR REGISTER(0x58024420)
#define RCC_PLLCKSELR REGISTER(0x58024428)
#define RCC_PLLCFGR REGISTER(0x5802442c)
#define RCC_PLL1DIVR REGISTER(0x58024430)
#define RCC_AHB4ENR REGISTER(0x580244e0)
#define RCC_APB1LENR REGISTER(0x580244e8)
#define PWR_CSR1 REGISTER(0x58024804)
#define PWR_CR3 REGISTER(0x5802480c)
#define PWR_D3CR REGISTER(0x58024818)
#define FLASH_ACR REGISTER(0x52002000)
#define DEVICE_ID REGISTER(0x5c001000)
/* Bit 0 limits the AXI SRAM to one outstanding read. */
#define AXI_SRAM_ISSUING REGISTER(0x51008108)
#define GPIOD 0x58020c00
#define USART_CR1 REGISTER(0x40004800)
#define USART_CR3 REGISTER(0x40004808)
#define USART_BRR REGISTER(0x4000480c)
#define USART_ISR REGISTER(0x4000481c)
#define USART_RDR REGISTER(0x40004824)
#define USART_TDR REGISTER(0x40004828)

#define CORE_HZ 400000000
#define APB1_HZ (CORE_HZ / 4)

enum { HSEON = 1 << 16, HSERDY = 1 << 17, HSEBYP = 1 << 18, PLL1ON = 1 << 24, PLL1RDY = 1 << 25, PLLSRC_HSE = 2 };
enum { PLL1_INPUT_2_TO_4_MHZ = 1 << 2, DIVP1EN = 1 << 16, SW_PLL1 = 3, SWS_PLL1 = 3 << 3 };
enum { AHB_BY_2 = 8, APB_BY_2 = 4 << 4, APB2_BY_2 = 4 << 8, GPIODEN = 1 << 3, USART3EN = 1 << 18 };
enum { SUPPLY_BITS = 7, LDO_SUPPLY = 2, VOLTAGE_READY = 1 << 13, VOS_SCALE_1 = 3 << 14 };
enum { TWO_WAIT_STATES = 2, PROGRAMMING_DELAY = 2 << 4, REVISION_X = 0x2000 };
enum { UE = 1, RE = 1 << 2, TE = 1 << 3, OVRDIS = 1 << 12 };

static void start_clocks(void) {
    PWR_CR3 = (PWR_CR3 & ~(uint32_t)SUPPLY_BITS) | LDO_SUPPLY;
    wait_until_set(&PWR_CSR1, VOLTAGE_READY);
    PWR_D3CR |= VOS_SCALE_1;
    wait_until_set(&PWR_D3CR, VOLTAGE_READY);
    /* The PLL source is the ST-LINK's 8 MHz clock. If the board does not route that clock to the chip, the source is
     * the 64 MHz HSI. DIVM1 divides either source to 4 MHz. */
    RCC_CR |= HSEBYP;
    RCC_CR |= HSEON;
    RCC_PLLCKSELR = poll_until_set(&RCC_CR, HSERDY) ? PLLSRC_HSE | 2 << 4 : 16 << 4;
    RCC_PLLCFGR = PLL1_INPUT_2_TO_4_MHZ | DIVP1EN;
    /* DIVN1 = 200 and DIVP1 = 2. Each field holds its value minus 1. */
    RCC_PLL1DIVR = 199 | 1 << 9 | 1 << 16 | 1 << 24;
    RCC_CR |= PLL1ON;
    wait_until_set(&RCC_CR, PLL1RDY);
    RCC_D1CFGR = AHB_BY_2 | APB_BY_2;
    RCC_D2CFGR = APB_BY_2 | APB2_BY_2;
    RCC_D3CFGR = APB_BY_2;
    RCC_CFGR |= SW_PLL1;
    wait_until_set(&RCC_CFGR, SWS_PLL1);
    /* Reduce the wait states from the reset value of 7 to the 2 that a 200 MHz bus needs. */
    FLASH_ACR = TWO_WAIT_STATES | PROGRAMMING_DELAY;
}

void port_write(const uint8_t *bytes, size_t count) { usart_write(&USART_ISR, &USART_TDR, bytes, count); }

/* cycles() reads the DWT cycle counter, extended to 64 bits. */
uint64_t port_clock(void) { return cycles(); }

uint32_t port_clock_rate(void) { return CORE_HZ; }

int main(void) {
    /* Work around an erratum of the first chip revision: overlapping reads of AXI SRAM can return wrong data. */
    if (DEVICE_ID >> 16 < REVISION_X) AXI_SRAM_ISSUING = 1;
    start_clocks();
    enable_m7_caches();
    enable_clock(&RCC_AHB4ENR, GPIODEN);
    enable_clock(&RCC_APB1LENR, USART3EN);
    /* give_pin_to selects a pin's alternate function. */
    give_pin_to(GPIOD, 8, AF_USART);
    give_pin_to(GPIOD, 9, AF_USART);
    USART_BRR = (APB1_HZ + BAUD / 2) / BAUD;
    USART_CR3 = OVRDIS;
    USART_CR1 = UE | TE | RE;
    serve_usart(&USART_ISR, &USART_RDR);
}
