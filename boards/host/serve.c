/* Runs the harness (the device's side of the test protocol) on an operating system, over a serial device, TCP, or
 * standard input and output. The port_* functions are the harness's platform layer, which port.h declares. */
#define _DEFAULT_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef _WIN32
#include <ws2tcpip.h>
#else
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <termios.h>
#define closesocket close
#endif

#include "executable.h"
#include "port.h"

/* On Windows, read and write do not work on sockets. */
static int is_socket, output_descriptor;
/* Replies are buffered, so that each reply is sent with one system call. */
static uint8_t send_buffer[1 << 15];
static size_t buffered_bytes;
/* Points to QEMU's count of executed instructions, or is NULL outside QEMU. The count is memory-mapped from the file
 * whose path is in the environment variable INSTRUCTION_COUNTER. */
static const volatile uint64_t *emulator_counter;

static void flush_send_buffer(void) {
    for (size_t sent = 0; sent < buffered_bytes;) {
        const char *source = (const char *)send_buffer + sent;
        const unsigned remaining_bytes = (unsigned)(buffered_bytes - sent);
        const ssize_t count = is_socket ? send(output_descriptor, source, remaining_bytes, 0)
                                        : write(output_descriptor, source, remaining_bytes);
        if (count <= 0) break;
        sent += (size_t)count;
    }
    buffered_bytes = 0;
}

void port_write(const uint8_t *bytes, size_t count) {
    for (; count; count--) {
        if (buffered_bytes == sizeof send_buffer) flush_send_buffer();
        send_buffer[buffered_bytes++] = *bytes++;
    }
}

uint64_t port_clock(void) {
    struct timespec now;
    if (emulator_counter) return *emulator_counter;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

/* Ticks per second. A rate of 0 means that port_clock counts instructions. */
uint32_t port_clock_rate(void) { return emulator_counter ? 0 : 1000000000u; }

/* Stack usage is not measured on an operating system. */
uint32_t port_stack_used(void) { return 0; }

static void serve_stream(int input_fd, int output_fd) {
    static char bytes[1 << 15];
    output_descriptor = output_fd;
    for (ssize_t count; (count = is_socket ? recv(input_fd, bytes, sizeof bytes, 0)
                                           : read(input_fd, bytes, sizeof bytes)) > 0;
         flush_send_buffer())
        harness_receive((const uint8_t *)bytes, (size_t)count);
}

void serve_standard_streams(void) {
#ifdef __linux__
    const char *counter_path = getenv("INSTRUCTION_COUNTER");
    if (counter_path) {
        emulator_counter = mmap(NULL, sizeof *emulator_counter, PROT_READ, MAP_SHARED, open(counter_path, O_RDONLY), 0);
        if (emulator_counter == MAP_FAILED) exit_with_error(counter_path, NULL);
    }
#endif
    serve_stream(STDIN_FILENO, STDOUT_FILENO);
}

#ifdef _WIN32
void serve_serial(const char *path) { exit_with_error(path, "on Windows, serve the harness with --tcp"); }
#else
/* On Linux, termios takes constants such as B921600 instead of the numeric rate. */
#define PASTE_TERMIOS_SPEED(rate) B##rate
#define TERMIOS_SPEED(rate) PASTE_TERMIOS_SPEED(rate)

void serve_serial(const char *path) {
    struct termios settings;
    int device = open(path, O_RDWR | O_NOCTTY);
    if (device < 0 || tcgetattr(device, &settings)) exit_with_error(path, NULL);
    cfmakeraw(&settings);
    settings.c_cflag |= CLOCAL | CREAD;
#ifdef __linux__
    const speed_t speed = TERMIOS_SPEED(BAUD);
#else
    const speed_t speed = BAUD;
#endif
    if (cfsetspeed(&settings, speed) || tcsetattr(device, TCSANOW, &settings)) exit_with_error(path, NULL);
    serve_stream(device, device);
}
#endif

static void enable_socket_option(int connection, int level, int option) {
    const int enabled = 1;
    setsockopt(connection, level, option, (const char *)&enabled, sizeof enabled);
}

static int listen_tcp(const char *endpoint) {
    char host[INET_ADDRSTRLEN] = "127.0.0.1", *end;
    const char *colon = strrchr(endpoint, ':'), *digits = colon ? colon + 1 : endpoint;
    if (colon) snprintf(host, sizeof host, "%.*s", (int)(colon - endpoint), endpoint);
    const long port = strtol(digits, &end, 10);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    if (end == digits || *end || port < 0 || port > 65535 || inet_pton(AF_INET, host, &address.sin_addr) != 1)
        exit_with_error(endpoint, "expected PORT, or an IPv4 ADDRESS:PORT");
    socklen_t length = sizeof address;
    const int server = (int)socket(AF_INET, SOCK_STREAM, 0);
#ifdef _WIN32
    const char *const reason = "the port is in use, or the address is not a local one";
#else
    const char *const reason = NULL;
    enable_socket_option(server, SOL_SOCKET, SO_REUSEADDR);
#endif
    if (bind(server, (struct sockaddr *)&address, length) || listen(server, 1) ||
        getsockname(server, (struct sockaddr *)&address, &length))
        exit_with_error(endpoint, reason);
    printf("Listening on socket://%s:%d\n", host, ntohs(address.sin_port));
    fflush(stdout);
    return server;
}

void serve_tcp(const char *endpoint) {
#ifdef _WIN32
    WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
#else
    signal(SIGPIPE, SIG_IGN);
#endif
    is_socket = 1;
    for (const int server = listen_tcp(endpoint);;) {
        const int client = (int)accept(server, NULL, NULL);
        if (client < 0) continue;
        enable_socket_option(client, IPPROTO_TCP, TCP_NODELAY);
        /* Keepalive detects a dead client, which would otherwise hold the only connection indefinitely. */
        enable_socket_option(client, SOL_SOCKET, SO_KEEPALIVE);
        serve_stream(client, client);
        closesocket(client);
    }
}
