// What a product's epilogue does where one of its tensors is in 8 bits. Its bias is then the first
// of some tables, each with a number for every column, and it stores
//
//   activation(sum * SUM_GAIN + BIAS + residual * RESIDUAL_GAIN) * OUTPUT_GAIN
//
// TABLES   how many of them it has. The others count as 1
// ADDED    the element type of the residual
#pragma once
#include "codes.cuh"

#ifndef TABLES
#define TABLES 1
#define ADDED IN
#endif

enum Table { BIAS, SUM_GAIN, RESIDUAL_GAIN, OUTPUT_GAIN };

using Sum = Summed<IN>::As;
