/* Pico SDK board support for the harness. The harness is the test firmware that runs inferences on the host's request.
 * This code listens on USB and on UART0 (GP0 and GP1), and replies on the interface that the request came from. */
#include "hardware/uart.h"
#include "pico/stdio/driver.h"
#include "pico/stdio_usb.h"
#include "pico/stdlib.h"
#include "port.h"

enum { TX_PIN = 0, RX_PIN = 1 };

static bool is_usb_request;

/* Calls the USB driver directly, because the SDK's stdio would translate line endings. */
void port_write(const uint8_t *bytes, size_t count) {
    if (is_usb_request) stdio_usb.out_chars((const char *)bytes, (int)count);
    else uart_write_blocking(uart0, bytes, count);
}

uint64_t port_clock(void) { return time_us_64(); }

uint32_t port_clock_rate(void) { return 1000000; }

/* 0 means that stack usage is not measured. */
uint32_t port_stack_used(void) { return 0; }

int main(void) {
    static uint8_t bytes[64];
    stdio_usb_init();
    uart_init(uart0, BAUD);
    gpio_set_function(TX_PIN, GPIO_FUNC_UART);
    gpio_set_function(RX_PIN, GPIO_FUNC_UART);
    gpio_pull_up(RX_PIN);
    for (;;) {
        int count = 0;
        while (count < (int)sizeof bytes && uart_is_readable(uart0)) bytes[count++] = (uint8_t)uart_getc(uart0);
        is_usb_request = count == 0;
        if (is_usb_request) count = stdio_usb.in_chars((char *)bytes, sizeof bytes);
        if (count > 0) harness_receive(bytes, (size_t)count);
    }
}
