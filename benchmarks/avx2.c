// Hides AVX-512, AMX and VNNI from a process, so that every library in it takes its kernels for AVX2.
// It needs Linux, and `cpuid_fault` among the flags in /proc/cpuinfo. README.md has the command.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// The CPUID instruction now faults, and this answers in its place.
static void answer(int number, siginfo_t *info, void *context) {
  greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (*(unsigned short *)r[REG_RIP] != 0xA20F) { signal(SIGSEGV, SIG_DFL); return; }
  unsigned leaf = r[REG_RAX], part = r[REG_RCX], a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, part, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7 && part == 0) b &= ~0xDC230000, c &= ~0x5842, d &= ~0x3C0010C;
  if (leaf == 7 && part == 1) a = d = 0;
  r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d, r[REG_RIP] += 2;
}

__attribute__((constructor)) static void begin(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) perror("CPUID can't be intercepted here"), exit(1);
}
