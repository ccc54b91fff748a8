"""64-bit Arm Linux, as on a Raspberry Pi."""

from firmware_gen.targets.architectures.linux import Linux


class AArch64Linux(Linux):
    name = "aarch64-linux"
    gnu_prefix = "aarch64-linux-gnu-"
    static_target = "aarch64-linux-musl"
    shared_target = "aarch64-linux-gnu"
    qemu_program = "qemu-aarch64"
    target_condition = "defined(__aarch64__) && !defined(__APPLE__) && !defined(_WIN32)"

    def get_elf_machine(self) -> str:
        return "AArch64"

    def get_tflm_make_variables(self) -> list[str]:
        return ["TARGET_ARCH=aarch64", f"TARGET_TOOLCHAIN_PREFIX={self.gnu_prefix}"]


ARCHITECTURE = AArch64Linux
