/* The kinds of number that _products.pyx computes in. */
#ifndef FUSEDMM_NUMBER_H
#define FUSEDMM_NUMBER_H

typedef enum {
    FM_SINGLE_REAL, FM_DOUBLE_REAL, FM_SINGLE_COMPLEX, FM_DOUBLE_COMPLEX,
    FM_TRUTH, FM_BITS8, FM_BITS16, FM_BITS32, FM_BITS64
} fm_number;

#endif
