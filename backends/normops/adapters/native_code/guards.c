/* Notes the first access to a guard page, and lets the kernel go on. It works on any thread. */

#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static uintptr_t low, high, page, first_fault;
static struct sigaction earlier_segv, earlier_bus;

uintptr_t normops_unwatch(void) {
    sigaction(SIGSEGV, &earlier_segv, 0);
    sigaction(SIGBUS, &earlier_bus, 0);
    return first_fault;
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    uintptr_t address = (uintptr_t)info->si_addr;
    if (address < low || address >= high ||
        mprotect((void *)(address - address % page), page, PROT_READ | PROT_WRITE)) {
        normops_unwatch(); /* The instruction faults again, and the earlier handler reports it. */
        return;
    }
    __sync_bool_compare_and_swap(&first_fault, 0, address);
}

void normops_watch(uintptr_t start, uintptr_t stop) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    low = start, high = stop, page = sysconf(_SC_PAGESIZE), first_fault = 0;
    sigaction(SIGSEGV, &action, &earlier_segv);
    sigaction(SIGBUS, &action, &earlier_bus);
}
