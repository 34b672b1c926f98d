/* Bodies for the entry points of NVIDIA's closed libraries, which need a real driver to start. */
#pragma once
#include "dry_run.h"

#include <stddef.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define LAUNCHES(name) int name(void) { gpumem_values_launched(); return 0; }
#define REPORTS(name, event) int name(void) { gpumem_values_launched(); gpumem_values_report(event); return 0; }

/* A size query whose answer goes to the argument after the first `skipped`, none of them floats. */
#define NO_WORKSPACE(name, skipped, type) int name(SKIP_##skipped, type *size) { *size = 0; return 0; }

#define SKIP_3 void *a, void *b, void *c
#define SKIP_4 SKIP_3, void *d
#define SKIP_5 SKIP_4, void *e
#define SKIP_6 SKIP_5, void *f
#define SKIP_7 SKIP_6, void *g
#define SKIP_8 SKIP_7, void *h
#define SKIP_9 SKIP_8, void *i
#define SKIP_10 SKIP_9, void *j
#define SKIP_11 SKIP_10, void *k
#define SKIP_12 SKIP_11, void *l
#define SKIP_16 SKIP_12, void *m, void *n, void *o, void *p
#define SKIP_17 SKIP_16, void *q
