/* Macros for writing kernels in Arm assembly. A kernel uses assembly when its inner loop needs every register. */
#ifndef ASSEMBLY_H_
#define ASSEMBLY_H_

#define STRINGIFY_TOKENS(expression) #expression
#define STRINGIFY(expression) STRINGIFY_TOKENS(expression)

/* Conditionals and loops that the assembler expands. Inside FOR_REGISTERS, `\reg` is the current register. */
#define IF(condition, instructions) ".if " STRINGIFY(condition) "\n" instructions ".endif\n"
#define IF_ELSE(condition, instructions, else_instructions) IF(condition, instructions ".else\n" else_instructions)
#define REPEAT(count, instructions) ".rept " STRINGIFY(count) "\n" instructions ".endr\n"
#define FOR_REGISTERS(registers, instructions) ".irp reg, " registers "\n" instructions ".endr\n"

/* GCC adds stack-protector and profiling code even to a naked function. That code corrupts the caller's stack and
 * registers. */
#if defined(__clang__) || __GNUC__ >= 11
#define NO_STACK_CHECK no_stack_protector
#else
#define NO_STACK_CHECK optimize("no-stack-protector")
#endif
#define NAKED_FUNCTION static __attribute__((naked, noinline, unused, no_instrument_function, NO_STACK_CHECK))
/* Marks a parameter that only the assembly reads, from its argument register. */
#define IN_REGISTER __attribute__((unused))

/* The optimizer assumes that a naked function accesses no memory and clobbers no registers. Calling through an
 * opaque pointer prevents that assumption. */
#define CALL_NAKED(function, ...)                             \
    do {                                                      \
        __typeof__(&*(function)) opaque_pointer = (function); \
        OPTIMIZATION_BARRIER(opaque_pointer);                 \
        opaque_pointer(__VA_ARGS__);                          \
    } while (0)

#endif
