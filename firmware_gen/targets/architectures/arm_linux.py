"""32-bit Arm Linux, as in the 32-bit Raspberry Pi OS."""

from firmware_gen.targets.architectures.base import Compiler
from firmware_gen.targets.architectures.linux import Linux


class ArmLinux(Linux):
    name = "arm-linux"
    gnu_prefix = "arm-linux-gnueabihf-"
    static_target = "arm-linux-musleabihf"
    shared_target = "arm-linux-gnueabihf"
    qemu_program = "qemu-arm"
    target_condition = "defined(__arm__)"

    def get_target_flags(self, compiler: Compiler) -> list[str]:
        # The GCC of Raspberry Pi OS defaults to the FPU of the Raspberry Pi 1, which has no NEON.
        fpu_flags = ["-mfpu=neon"] if compiler == "gcc" and self.board.isa == "neon32" else []
        return [*super().get_target_flags(compiler), *fpu_flags]

    def get_elf_machine(self) -> str:
        return "ARM"

    def get_tflm_make_variables(self) -> list[str]:
        return ["TARGET_ARCH=armv7l", f"TARGET_TOOLCHAIN_PREFIX={self.gnu_prefix}"]


ARCHITECTURE = ArmLinux
