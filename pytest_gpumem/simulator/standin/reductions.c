/* The arithmetic of NCCL's reductions. Terms are taken in the order of ranks, at full width, and
 * rounded once, so every rank gets the same bits on every run. */
#include "collectives.h"

#define CHUNK 4096

static const struct format { size_t size; int exponent_bits, fraction_bits; } formats[TYPES] = {
    [INT8] = {1}, [UINT8] = {1}, [INT32] = {4}, [UINT32] = {4}, [INT64] = {8}, [UINT64] = {8}, [FLOAT32] = {4}, [FLOAT64] = {8},
    [FLOAT16] = {2, 5, 10}, [BFLOAT16] = {2, 8, 7}, [FLOAT8_E4M3] = {1, 4, 3}, [FLOAT8_E5M2] = {1, 5, 2},
};

size_t size_of_type(int type) { return type >= 0 && type < TYPES ? formats[type].size : 0; }

typedef union { double number; uint64_t bits; } wide;
static double power_of_two(int exponent) { return (wide){.bits = (uint64_t)(exponent + 1023) << 52}.number; }

/* The code above the largest finite number. E4M3 has no infinity, and only this one NaN. */
static unsigned first_special(int type) {
    struct format f = formats[type];
    return type == FLOAT8_E4M3 ? 0x7f : ((1u << f.exponent_bits) - 1) << f.fraction_bits;
}

static double widen(unsigned code, int type) {
    struct format f = formats[type];
    unsigned sign = 1u << (8 * f.size - 1), magnitude = code & (sign - 1), one = 1u << f.fraction_bits;
    int exponent = magnitude / one, bias = (1 << (f.exponent_bits - 1)) - 1;
    double number = magnitude < first_special(type)
        ? (magnitude % one + (exponent ? one : 0)) * power_of_two((exponent ? exponent : 1) - bias - f.fraction_bits)
        : magnitude % one ? __builtin_nan("") : __builtin_inf();
    return code & sign ? -number : number;
}

/* Rounds to the nearest, ties to even. The 8-bit formats saturate, as they do in NCCL. */
static unsigned narrow(double number, int type) {
    struct format f = formats[type];
    unsigned sign = 1u << (8 * f.size - 1), largest = first_special(type) - (f.size == 1), code = largest;
    if (number != number) return sign - 1;
    double magnitude = __builtin_fabs(number);
    int bias = (1 << (f.exponent_bits - 1)) - 1, exponent = (int)((wide){magnitude}.bits >> 52) - 1023;
    if (exponent < 1 - bias) exponent = 1 - bias;
    if (exponent <= bias + 1) {
        double units = magnitude * power_of_two(f.fraction_bits - exponent) + 0x1p52 - 0x1p52;
        code = ((exponent + bias - 1) << f.fraction_bits) + (unsigned)units;
    }
    return (code < largest ? code : largest) | (__builtin_signbit(number) ? sign : 0);
}

static __int128 integer_at(const void *address, int type) {
    switch (type) {
    case INT8: return *(const int8_t *)address;
    case UINT8: return *(const uint8_t *)address;
    case INT32: return *(const int32_t *)address;
    case UINT32: return *(const uint32_t *)address;
    case INT64: return *(const int64_t *)address;
    default: return *(const uint64_t *)address;
    }
}

double number_at(const void *address, int type) {
    if (type == FLOAT32) return *(const float *)address;
    if (type == FLOAT64) return *(const double *)address;
    if (type <= UINT64) return integer_at(address, type);
    return widen(formats[type].size == 1 ? *(const uint8_t *)address : *(const uint16_t *)address, type);
}

static void store_integer(void *address, size_t size, uint64_t integer) {
    if (size == 1) *(uint8_t *)address = integer;
    else if (size == 2) *(uint16_t *)address = integer;
    else if (size == 4) *(uint32_t *)address = integer;
    else *(uint64_t *)address = integer;
}

static void store_number(void *address, int type, double number) {
    if (type == FLOAT32) *(float *)address = number;
    else if (type == FLOAT64) *(double *)address = number;
    else store_integer(address, formats[type].size, narrow(number, type));
}

/* A NaN loses to any number in a maximum or minimum, as with CUDA's fmax. */
static double combine_numbers(int reduction, double a, double b) {
    if (reduction == MAXIMUM) return a > b || b != b ? a : b;
    if (reduction == MINIMUM) return a < b || b != b ? a : b;
    return reduction == PRODUCT ? a * b : a + b;
}

static __int128 combine_integers(int reduction, __int128 a, __int128 b) {
    if (reduction == MAXIMUM) return a > b ? a : b;
    if (reduction == MINIMUM) return a < b ? a : b;
    return reduction == PRODUCT ? (__int128)((uint64_t)a * (uint64_t)b) : a + b;
}

/* Reduces one unit, from `offset` in each rank's message. */
int reduce_messages(struct communicator *communicator, const struct message *messages, size_t offset, void *to) {
    struct envelope first = messages->envelope;
    size_t size = formats[first.type].size, total = first.unit / size;
    int divisor = first.reduction == AVERAGE ? communicator->ranks : 1;
    bool integers = first.type <= UINT64;
    uint64_t terms[CHUNK];
    union { double number; __int128 integer; } results[CHUNK];
    for (size_t start = 0; start < total; start += CHUNK) {
        size_t count = total - start < CHUNK ? total - start : CHUNK;
        for (int rank = 0; rank < communicator->ranks; rank++) {
            const struct message *message = &messages[rank];
            TRY(mailbox_read(communicator, message, terms, count * size, offset + start * size));
            for (size_t i = 0; i < count; i++) {
                const char *term = (const char *)terms + i * size;
                if (integers) {
                    __int128 integer = integer_at(term, first.type) * (int64_t)message->envelope.scale;
                    results[i].integer = rank ? combine_integers(first.reduction, results[i].integer, integer) : integer;
                } else {
                    double number = number_at(term, first.type) * message->envelope.scale;
                    results[i].number = rank ? combine_numbers(first.reduction, results[i].number, number) : number;
                }
            }
        }
        for (size_t i = 0; i < count; i++) {
            char *result = (char *)to + (start + i) * size;
            if (integers) store_integer(result, size, results[i].integer / divisor);
            else store_number(result, first.type, results[i].number / divisor);
        }
    }
    return 0;
}

/* Reduces as many copies of `own` as there are ranks, of which there may be thousands. */
void reduce_copies(const struct operation *o, const void *own, double scale) {
    size_t size = formats[o->type].size;
    int copies = o->reduction == SUM || o->reduction == PRODUCT ? o->communicator->ranks : 1;
    if (copies == 1 && scale == 1) return (void)memmove(o->to, own, o->count * size);
    for (size_t at = 0; at < o->count * size; at += size) {
        const char *term = (const char *)own + at;
        char *result = (char *)o->to + at;
        if (o->type <= UINT64) {
            __int128 integer = integer_at(term, o->type) * (int64_t)scale, total = o->reduction == PRODUCT;
            for (int left = copies; left; left >>= 1, integer = combine_integers(o->reduction, integer, integer))
                if (left & 1) total = combine_integers(o->reduction, total, integer);
            store_integer(result, size, total);
        } else {
            double number = number_at(term, o->type) * scale, total = o->reduction == PRODUCT ? 1 : number * copies;
            for (int left = o->reduction == PRODUCT ? copies : 0; left; left >>= 1, number *= number)
                if (left & 1) total *= number;
            store_number(result, o->type, total);
        }
    }
}
