/* Files with no name, which other processes open through /proc/PID/fd. None is ever left behind. */
#include "standin.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

struct file_address file_address_of(int file) {
    struct stat status;
    return (struct file_address){getpid(), file, fstat(file, &status) ? 0 : status.st_ino};
}

#define PATH_OF(address) char path[64]; snprintf(path, sizeof path, "/proc/%d/fd/%d", address.pid, address.file)

/* The holder may be gone, and its PID or descriptor reused for something else. */
bool file_is_held(struct file_address address) {
    struct stat status;
    PATH_OF(address);
    return !stat(path, &status) && status.st_ino == address.inode;
}

int file_open(struct file_address address) {
    PATH_OF(address);
    return file_is_held(address) ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

/* What was never written reads as zeros. */
bool file_read(int file, void *to, size_t size, uint64_t offset) {
    for (ssize_t done; size; to = (char *)to + done, size -= done, offset += done) {
        while ((done = pread(file, to, size, offset)) < 0 && errno == EINTR) {}
        if (done < 0) return false;
        if (!done) return memset(to, 0, size);
    }
    return true;
}

bool file_write(int file, const void *from, size_t size, uint64_t offset) {
    for (ssize_t done; size; from = (const char *)from + done, size -= done, offset += done) {
        while ((done = pwrite(file, from, size, offset)) < 0 && errno == EINTR) {}
        if (done <= 0) return false;
    }
    return true;
}

void file_discard(int file, size_t size, uint64_t offset) {
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}
