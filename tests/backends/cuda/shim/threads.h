// What threads.cpp gives a kernel.

struct Index { unsigned x, y; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp(unsigned mask);
unsigned long long exchange(unsigned mask, unsigned long long own, int apart);
