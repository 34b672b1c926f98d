/* Tells the stand-in when a thread is inside an operator whose values Python computes.
 * There, native code runs for its allocations alone and must leave memory untouched. */
#include "dry_run.h"

#include <stddef.h>
#include <stdint.h>
#include <string.h>

static __thread struct {
    int inside, events, answered, passes_checks, spare_host, expected;
    int64_t answer;
} dry_run;

/* Kernels launched outside any operator: nobody computes what they would have written. */
long gpumem_values_strays;

/* Told of each copy or fill that no operator makes, before it happens (see raw_copies.py). */
void (*gpumem_values_raw_copy)(void *to, const void *from, size_t overwritten, int skipped);

/* Returns 1, and changes nothing, if this thread is inside an operator already. */
int gpumem_values_enter(void) {
    if (dry_run.inside) return 1;
    dry_run.inside = 1;
    dry_run.events = dry_run.answered = dry_run.spare_host = 0;
    return 0;
}

int gpumem_values_is_entered(void) { return dry_run.inside; }

int gpumem_values_leave(void) {
    dry_run.inside = 0;
    return dry_run.events;
}

/* The number that torch is about to read back from the device, to size an allocation. With
 * `passes_checks`, it also reads a bool that vouches for the input, and that is true. */
void gpumem_values_answer(int64_t answer, int passes_checks) {
    dry_run.passes_checks = passes_checks;
    dry_run.answered = 1;
    dry_run.answer = answer;
}

/* The operator is a copy, whose destination on the host Python fills afterwards. */
void gpumem_values_spare_host(void) { dry_run.spare_host = 1; }

void gpumem_values_report(int event) { dry_run.events |= event; }

/* While this thread's count is above 0, Python answers for the kernels that it launches. */
void gpumem_values_expect_launches(int change) { dry_run.expected += change; }

void gpumem_values_launched(void) {
    if (!dry_run.inside && !dry_run.expected) __atomic_fetch_add(&gpumem_values_strays, 1, __ATOMIC_RELAXED);
}

int gpumem_values_withholds(void *host_destination, size_t size) {
    if (!dry_run.inside) return 0;
    if (host_destination && size && !dry_run.spare_host) {
        memset(host_destination, 0, size);
        if (dry_run.answered && dry_run.passes_checks && size == 1)
            *(char *)host_destination = 1;
        else if (dry_run.answered)
            memcpy(host_destination, &dry_run.answer, size < 8 ? size : 8);
        else
            dry_run.events |= READ_DEVICE;
    }
    return 1;
}
