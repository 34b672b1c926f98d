/* What torch's native code did while an operator ran. dry_run.py reads these bits. */
#pragma once

enum {
    READ_DEVICE = 1 << 0,
    USED_CUDNN = 1 << 1,
    USED_CUFFT = 1 << 2,
    USED_CUSOLVER = 1 << 3,
    USED_MODELLED_WORKSPACE = 1 << 4,
};

void gpumem_values_report(int event);
void gpumem_values_launched(void);
