/* Who holds how much of each card, shared by all processes of a run.
 *
 * The ledger is a file with no name, so nothing is left behind however the run ends. A child opens
 * it through an ancestor's /proc/PID/fd. A process owns an account for as long as it holds a record
 * lock on it: the kernel drops that lock at exit, kill or exec, and a fork does not inherit it. */
#include "standin.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define WHOLE_LEDGER MAX_PROCESSES /* the byte whose lock guards every account */
#define HOST_PID_OFFSET (1u << 22) /* above any PID that Linux hands out */

/* While any process asks for a `delay`, an account stays open for that long after it has `ended`. */
struct account { unsigned pid; bool hidden; double delay, ended; size_t bytes[MAX_CARDS]; };
static struct account private_accounts[MAX_PROCESSES], *accounts = private_accounts, *mine;
static int file = -1;
static bool hidden, watching;
static char address[4096];

static int open_inherited(const char *inherited) {
    unsigned long inode;
    int length;
    if (sscanf(inherited, "%lu%n", &inode, &length) != 1) return -1;
    for (char path[64]; inherited += length, sscanf(inherited, " %63s%n", path, &length) == 1;) {
        /* The ancestor may be gone, and its PID or descriptor reused for something else. */
        struct stat status;
        if (stat(path, &status) || status.st_ino != inode || status.st_size != sizeof private_accounts) continue;
        int opened = open(path, O_RDWR | O_CLOEXEC);
        if (opened >= 0) return opened;
    }
    return -1;
}

void ledger_attach(void) {
    const char *inherited = getenv("PYTEST_GPUMEM_LEDGER");
    if (!inherited || (file = open_inherited(inherited)) < 0) {
        inherited = NULL;
        file = memfd_create("pytest-gpumem", MFD_CLOEXEC);
        if (file < 0 || ftruncate(file, sizeof private_accounts)) return;
    }
    struct stat status;
    void *shared = mmap(NULL, sizeof private_accounts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED || fstat(file, &status)) return;
    accounts = shared;
    snprintf(address, sizeof address, "%lu /proc/%d/fd/%d%s", (unsigned long)status.st_ino, getpid(),
        file, inherited ? inherited + strcspn(inherited, " ") : "");
}

/* What children need in PYTEST_GPUMEM_LEDGER; empty if the ledger could not be shared. */
const char *gpumem_ledger_address(void) { return address; }

void ledger_forget_parent(void) {
    mine = NULL;
    watching = false;
}

/* Returns the lock's type afterwards, which F_GETLK rewrites, or -1. */
static int record_lock(int command, short type, off_t byte) {
    struct flock request = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    int result;
    while ((result = fcntl(file, command, &request)) < 0 && errno == EINTR) {}
    return result < 0 ? -1 : request.l_type;
}

/* Takes the ledger, and closes the accounts of processes that have gone. */
static void begin(void) {
    record_lock(F_SETLKW, F_WRLCK, WHOLE_LEDGER);
    double now = monotonic_seconds(), delay = 0;
    for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++) {
        if (!account->pid || account->ended) continue;
        if (account != mine && record_lock(F_GETLK, F_WRLCK, account - accounts) == F_UNLCK) account->ended = now;
        else if (account->delay > delay) delay = account->delay;
    }
    for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++)
        if (account->ended && now - account->ended >= delay) *account = (struct account){0};
}

static void end(void) { record_lock(F_SETLK, F_UNLCK, WHOLE_LEDGER); }

static size_t total(int card) {
    size_t bytes = 0;
    for (int i = 0; i < MAX_PROCESSES; i++) bytes += accounts[i].bytes[card];
    return bytes;
}

static bool open_account(void) {
    for (int i = 0; !mine && i < MAX_PROCESSES; i++) {
        if (accounts[i].pid) continue;
        record_lock(F_SETLK, F_WRLCK, i);
        mine = &accounts[i];
        *mine = (struct account){.pid = getpid(), .hidden = hidden};
    }
    return mine;
}

bool ledger_charge(int card, size_t bytes) {
    begin();
    bool fits = bytes <= machine.memory - total(card) && open_account();
    if (fits) mine->bytes[card] += bytes;
    end();
    return fits;
}

void ledger_refund(int card, size_t bytes) {
    if (mine) mine->bytes[card] -= bytes;
}

size_t ledger_used(int card) {
    begin();
    size_t bytes = total(card);
    end();
    return bytes;
}

unsigned ledger_holdings(int card, struct holding holdings[MAX_PROCESSES]) {
    unsigned count = 0;
    begin();
    for (struct account *account = accounts; account < accounts + MAX_PROCESSES; account++) {
        unsigned pid = account->pid + (hidden || account->hidden ? HOST_PID_OFFSET : 0);
        if (account->bytes[card]) holdings[count++] = (struct holding){pid, account->bytes[card]};
    }
    end();
    return count;
}

/* In a container NVML lists processes under the host's PIDs, which match none inside.
 * Returns the previous setting. */
int gpumem_hide_from_nvml(int hide) {
    lock();
    bool before = hidden;
    hidden = hide;
    if (mine) mine->hidden = hide;
    unlock();
    return before;
}

/* A process that is killed cannot say when, so a delay needs someone to notice. */
static void *watch_for_ends(void *unused) {
    for (bool goes_on = true; goes_on; usleep(20000)) {
        lock();
        if ((goes_on = watching = mine->delay)) {
            begin();
            end();
        }
        unlock();
    }
    return NULL;
}

/* For how many seconds, from now on, the driver holds the memory of a process that has ended.
 * Returns the previous number. */
double gpumem_set_release_delay(double seconds) {
    double before = 0;
    lock();
    begin();
    if (open_account()) {
        before = mine->delay;
        mine->delay = seconds;
        if (seconds && !watching) watching = start_thread(watch_for_ends, "gpumem-lag");
    }
    end();
    unlock();
    return before;
}
