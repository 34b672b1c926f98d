/* Lazy loading: the driver copies a kernel's code to a card when it is first launched there.
 * It costs nothing unless a test asks (see faults.py), since the real sizes are not known. */
#include "standin.h"
#include <stdatomic.h>

#define SLOTS (1 << 17) /* several times the number of kernels in torch */

static struct slot { _Atomic(const void *) kernel; _Atomic unsigned devices; } slots[SLOTS];
static _Atomic size_t bytes_per_kernel;

/* Returns the previous setting. */
size_t gpumem_set_kernel_bytes(size_t bytes) { return atomic_exchange(&bytes_per_kernel, bytes); }

static struct slot *slot_of(const void *kernel) {
    for (size_t i = 0; i < SLOTS; i++) {
        struct slot *slot = &slots[((uintptr_t)kernel / 16 + i) % SLOTS];
        const void *found = NULL;
        if (atomic_compare_exchange_strong(&slot->kernel, &found, kernel) || found == kernel) return slot;
    }
    return NULL;
}

int load_kernel(const void *kernel) {
    struct slot *slot = kernel ? slot_of(kernel) : NULL;
    unsigned device = 1u << current_device;
    if (!slot || slot->devices & device) return 0;
    lock();
    size_t bytes = slot->devices & device ? 0 : bytes_per_kernel;
    bool fits = !bytes || ledger_charge(card_of(current_device), bytes);
    if (fits) slot->devices |= device;
    unlock();
    return fits ? 0 : fail(cudaErrorMemoryAllocation);
}
