// A quantised matrix times one row of inputs, in integers.
//
// Widening each code to a float costs more than fetching it. Inputs that are rounded to 16 bits
// multiply the codes as they are, and only a sum of several products is widened.
#pragma once

#include "packed.h"

bool takes_rounded(const Packed *matrix);

// The number of vectors that `round_inputs` fills.
int64_t rounded_size(const Packed *matrix);

void round_inputs(const Packed *matrix, const float *x, Floats *rounded);

// The products with `count` rows of the matrix, of which there are at most four.
Quad multiply_rounded(const Packed *matrix, int64_t first, int64_t count, const Floats *rounded);
