/* NVML's view of the machine. It sees every card, whatever CUDA_VISIBLE_DEVICES says, and it never
 * initialises CUDA. No wheel ships nvml.h, so the few types needed are declared here. */
#include "standin.h"

#include <sched.h>

enum { UNINITIALIZED = 1, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE,
    DRIVER_NOT_LOADED = 9, VERSION_MISMATCH = 25 };

typedef const char *Device;
struct memory { unsigned long long total, free, used; };
struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };
struct process_v1 { unsigned pid; unsigned long long bytes; };
struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
struct pci { char short_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; };
struct fabric { unsigned version; unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };

static const char handles[MAX_CARDS];
static _Atomic int users;

static int ready(void) { return users ? 0 : UNINITIALIZED; }

static int check(Device device) {
    TRY(ready());
    return (uintptr_t)device - (uintptr_t)handles < (uintptr_t)machine.cards ? 0 : INVALID_ARGUMENT;
}

static int give_text(const char *text, char *out, unsigned length) {
    return (unsigned)snprintf(out, length, "%s", text) < length ? 0 : INSUFFICIENT_SIZE;
}

int nvmlInit_v2(void) {
    if (!machine.cards) return DRIVER_NOT_LOADED;
    users++;
    return 0;
}

int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }

int nvmlShutdown(void) {
    TRY(ready());
    users--;
    return 0;
}

const char *nvmlErrorString(int status) {
    switch (status) {
    case 0: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return refusal_or("Not Supported");
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    default: return "Unknown Error";
    }
}

/* Programs parse these, so they have the form of a real release of the matching driver branch. */
#define OLD_DRIVER_VERSION (CUDA_VERSION >= 13000 ? "525.0.0" : "450.0.0")
#define DRIVER_VERSION (machine.old_driver ? OLD_DRIVER_VERSION : CUDA_VERSION >= 13000 ? "580.0.0" : "575.0.0")

int nvmlSystemGetDriverVersion(char *out, unsigned length) {
    TRY(ready());
    return give_text(DRIVER_VERSION, out, length);
}

int nvmlSystemGetNVMLVersion(char *out, unsigned length) {
    char version[32];
    TRY(ready());
    snprintf(version, sizeof version, "%d.%s", CUDA_VERSION / 1000 - machine.old_driver, DRIVER_VERSION);
    return give_text(version, out, length);
}

int nvmlSystemGetCudaDriverVersion(int *version) { return cudaDriverGetVersion(version); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(ready());
    *count = machine.cards;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    TRY(ready());
    if (index >= (unsigned)machine.cards) return INVALID_ARGUMENT;
    *device = &handles[index];
    return 0;
}

int nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }
int nvmlDeviceGetHandleByIndex(unsigned index, Device *device) { return nvmlDeviceGetHandleByIndex_v2(index, device); }

int nvmlDeviceGetHandleByUUID(const char *wanted, Device *device) {
    TRY(ready());
    for (int card = 0; card < machine.cards; card++) {
        char uuid[41];
        card_uuid_text(card, uuid);
        if (!strcmp(uuid, wanted)) return nvmlDeviceGetHandleByIndex_v2(card, device);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Device *device) {
    unsigned bus;
    TRY(ready());
    if (sscanf(id, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus - card_bus(0), device) ? NOT_FOUND : 0;
}

int nvmlDeviceGetIndex(Device device, unsigned *index) {
    TRY(check(device));
    *index = device - handles;
    return 0;
}

int nvmlDeviceGetMinorNumber(Device device, unsigned *number) { return nvmlDeviceGetIndex(device, number); }

int nvmlDeviceGetName(Device device, char *out, unsigned length) {
    TRY(check(device));
    return give_text(machine.name, out, length);
}

int nvmlDeviceGetUUID(Device device, char *out, unsigned length) {
    char uuid[41];
    TRY(check(device));
    card_uuid_text(device - handles, uuid);
    return give_text(uuid, out, length);
}

int nvmlDeviceGetPciInfo_v3(Device device, struct pci *out) {
    TRY(check(device));
    *out = (struct pci){.bus = card_bus(device - handles)};
    snprintf(out->short_id, sizeof out->short_id, "0000:%02X:00.0", out->bus & 0xff);
    snprintf(out->id, sizeof out->id, "00000000:%02X:00.0", out->bus);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    *major = machine.major;
    *minor = machine.minor;
    return check(device);
}

int nvmlDeviceGetComputeMode(Device device, int *mode) {
    *mode = 0;
    return check(device);
}

int nvmlDeviceIsMigDeviceHandle(Device device, unsigned *is_mig) {
    *is_mig = 0;
    return check(device);
}

/* Launchers pin each rank to the CPUs nearest its card. All those that the process may use are. */
int nvmlDeviceGetCpuAffinity(Device device, unsigned words, unsigned long *cpus) {
    cpu_set_t allowed;
    TRY(check(device));
    if (!words || !cpus) return INVALID_ARGUMENT;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return NOT_SUPPORTED;
    size_t room = words * sizeof *cpus;
    memset(cpus, 0, room);
    memcpy(cpus, &allowed, room < sizeof allowed ? room : sizeof allowed);
    return 0;
}

int nvmlDeviceGetCpuAffinityWithinScope(Device device, unsigned words, unsigned long *cpus, unsigned scope) {
    return nvmlDeviceGetCpuAffinity(device, words, cpus);
}

int nvmlDeviceSetCpuAffinity(Device device) { return check(device); }
int nvmlDeviceClearCpuAffinity(Device device) { return check(device); }

/* torch asks this before it uses expandable segments or peer access, and asserts success. */
int nvmlDeviceGetGpuFabricInfoV(Device device, struct fabric *out) {
    *out = (struct fabric){.version = out->version};
    return check(device);
}

/* Version 1 counts the driver's own memory as used; version 2 lists it apart. */
int nvmlDeviceGetMemoryInfo(Device device, struct memory *out) {
    TRY(check(device));
    lock();
    size_t used = ledger_used(device - handles);
    unlock();
    *out = (struct memory){machine.memory + machine.driver_bytes, machine.memory - used, used + machine.driver_bytes};
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, struct memory_v2 *out) {
    struct memory v1;
    TRY(nvmlDeviceGetMemoryInfo(device, &v1));
    if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
    *out = (struct memory_v2){out->version, v1.total, machine.driver_bytes, v1.free, v1.used - machine.driver_bytes};
    return 0;
}

static int list_holdings(Device device, unsigned *count, bool has_room, struct holding *holdings) {
    TRY(check(device));
    unsigned room = has_room ? *count : 0;
    lock();
    *count = ledger_holdings(device - handles, holdings);
    unlock();
    return *count > room ? INSUFFICIENT_SIZE : 0;
}

int nvmlDeviceGetComputeRunningProcesses(Device device, unsigned *count, struct process_v1 *out) {
    struct holding holdings[MAX_PROCESSES];
    TRY(list_holdings(device, count, out, holdings));
    for (unsigned i = 0; i < *count; i++) out[i] = (struct process_v1){holdings[i].pid, holdings[i].bytes};
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, struct process *out) {
    struct holding holdings[MAX_PROCESSES];
    TRY(list_holdings(device, count, out, holdings));
    for (unsigned i = 0; i < *count; i++) out[i] = (struct process){holdings[i].pid, holdings[i].bytes, ~0u, ~0u};
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device device, unsigned *count, struct process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, out);
}

static int list_none(Device device, unsigned *count) {
    *count = 0;
    return check(device);
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(Device device, unsigned *count) { return list_none(device, count); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count) { return list_none(device, count); }
int nvmlDeviceGetMPSComputeRunningProcesses_v2(Device device, unsigned *count) { return list_none(device, count); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Device device, unsigned *count) { return list_none(device, count); }
