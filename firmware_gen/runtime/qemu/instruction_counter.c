/* A QEMU plugin that counts executed instructions for an emulated Raspberry Pi. The counter is a memory-mapped file
 * that the firmware also maps. Distributions do not ship the plugin header, so QEMU's functions are declared here. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#if PLUGIN_VERSION < 7
#define TRANSLATION_CALLBACK_PARAMETERS uint64_t id __attribute__((unused)), void *block
#else
#define TRANSLATION_CALLBACK_PARAMETERS void *block, void *data __attribute__((unused))
#endif

/* Before plugin API version 7, this function has no `data` parameter and ignores the extra argument. */
void qemu_plugin_register_vcpu_tb_trans_cb(
    uint64_t id, void (*on_block_translated)(TRANSLATION_CALLBACK_PARAMETERS), void *data);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*on_block_executed)(unsigned cpu, void *data), int flags,
                                          void *data);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = PLUGIN_VERSION;
static uint64_t *counter;

static void on_block_executed(unsigned cpu, void *instruction_count) {
    (void)cpu;
    __atomic_fetch_add(counter, (uintptr_t)instruction_count, __ATOMIC_RELAXED);
}

static void on_block_translated(TRANSLATION_CALLBACK_PARAMETERS) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_block_executed, 0, (void *)qemu_plugin_tb_n_insns(block));
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    (void)info, (void)argc, (void)argv;
    int descriptor = open(getenv("INSTRUCTION_COUNTER"), O_RDWR);
    counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_block_translated, NULL);
    return counter == MAP_FAILED;
}
