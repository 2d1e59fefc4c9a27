// Reads GGML's blocks of quantised weights. Each type is read in pieces of 32 weights, and a piece
// is two runs of 16 neighbours, GAP apart. Each type has:
//
// start(piece)        where in a row a piece of that row starts
// fetch(from, piece)  loads a piece, counted from the start of the matrix
// run(place, second)  unpacks one of its runs, given the piece's number modulo 8
#pragma once
#include "numbers.cuh"

constexpr int PIECE = 32, RUN = 16;
constexpr unsigned EACH_BYTE = 0x01010101u, NIBBLES = 0x0f0f0f0fu;

// Each block is stored in two parts, so that the larger can be loaded 16 bytes at a time.
struct Blocks {
  const Chunk<16>* bodies;
  const unsigned short* rests;
};

// Weight i of a run is `scale` times its byte i, plus `offset`.
template <int BITS>
struct Run {
  Chunk<16> bytes;
  float scale, offset;

  // Byte i of a word plus LIFT. It is written into a float's mantissa, as converting is far slower.
  static constexpr float LIFT = 128;
  static DEVICE float lifted(unsigned word, int i) {
    if (BITS < 8) return __uint_as_float(__byte_perm(word, 0x43000000u, 0x7044 | i << 8));
    return __uint_as_float(__byte_perm(word, 0x4b000000u, 0x7440 | i)) - (0x800000 - LIFT);
  }
};

DEVICE float half_at(unsigned bits) { return widen(Half{static_cast<unsigned short>(bits)}); }

// The types of 32 weights in 4 or 5 bits. The rest is a scale, any minimum, and any fifth bits.
template <int BITS, bool MINIMUM>
struct SmallBlock {
  static constexpr int GAP = 16, REST = 1 + MINIMUM + 2 * (BITS - 4);
  Chunk<16> nibbles;
  unsigned short rest[REST];

  static DEVICE int start(int piece) { return piece * PIECE; }

  DEVICE void fetch(const Blocks& from, int piece) {
    nibbles = from.bodies[piece];
#pragma unroll
    for (int i = 0; i < REST; ++i) rest[i] = from.rests[piece * REST + i];
  }

  DEVICE Run<BITS> run(int place, int second) const {
    const float scale = half_at(rest[0]);
    Run<BITS> run = {{}, scale, MINIMUM ? half_at(rest[MINIMUM]) : -(1 << BITS - 1) * scale};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      run.bytes.words[i] = nibbles.words[i] >> 4 * second & NIBBLES;
      if constexpr (BITS == 5) {  // The product moves four bits to bit 4 of four bytes.
        const unsigned fifths = (second ? rest[REST - 1] : rest[REST - 2]) >> 4 * i & 15;
        run.bytes.words[i] |= fifths * 0x02040810u & 16 * EACH_BYTE;
      }
    }
    return run;
  }
};
using Q4_0 = SmallBlock<4, false>;
using Q4_1 = SmallBlock<4, true>;
using Q5_0 = SmallBlock<5, false>;
using Q5_1 = SmallBlock<5, true>;

// 32 signed bytes. The rest is their scale.
struct Q8_0 {
  static constexpr int GAP = 16;
  Chunk<16> front, back;
  unsigned short rest;

  static DEVICE int start(int piece) { return piece * PIECE; }

  DEVICE void fetch(const Blocks& from, int piece) {
    front = from.bodies[2 * piece], back = from.bodies[2 * piece + 1], rest = from.rests[piece];
  }

  DEVICE Run<8> run(int place, int second) const {
    Run<8> run = {{}, half_at(rest), -128 * half_at(rest)};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run.bytes.words[i] = (second ? back.words[i] : front.words[i]) ^ 128 * EACH_BYTE;
    return run;
  }
};

// 256 weights in 8 groups: a header, any fifth bits, and nibbles. The header has two halves, and
// for each group a 6-bit multiple of the first as its scale, and of the second to subtract.
template <int BITS>
struct SuperBlock {
  static constexpr int GAP = 32, CHUNKS = BITS == 5 ? 11 : 9;
  Chunk<16> header, fifths, nibbles;

  static DEVICE int start(int piece) { return (piece >> 1) * 64 + (piece & 1) * RUN; }

  DEVICE void fetch(const Blocks& from, int piece) {
    const Chunk<16>* block = from.bodies + (piece >> 3) * CHUNKS;
    header = block[0], nibbles = block[CHUNKS - 8 + (piece & 7)];
    if constexpr (BITS == 5) fifths = block[1 + (piece & 1)];
  }

  DEVICE Run<BITS> run(int place, int second) const {
    const int group = (place & 6) + second;
    const auto multiple = [&](unsigned early, unsigned late) {
      // The last four groups have a nibble in `late`, and two more bits atop the first four's.
      const unsigned four =
          place & 4 ? late & NIBBLES | early >> 2 & 48 * EACH_BYTE : early & 63 * EACH_BYTE;
      return float(four >> 8 * (group & 3) & 255);
    };
    const unsigned* words = header.words;
    Run<BITS> run = {{},
                     half_at(words[0]) * multiple(words[1], words[3]),
                     -half_at(words[0] >> 16) * multiple(words[2], words[3] >> 4)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      run.bytes.words[i] = nibbles.words[i] >> 4 * second & NIBBLES;
      if constexpr (BITS == 5) run.bytes.words[i] |= (fifths.words[i] >> group & EACH_BYTE) << 4;
    }
    return run;
  }
};
using Q4_K = SuperBlock<4>;
using Q5_K = SuperBlock<5>;

// 256 weights: 8 chunks of nibbles, 4 of the upper two bits, and one with a signed byte for each
// run. Its scale is that multiple of the rest.
struct Q6_K {
  static constexpr int GAP = 64, CHUNKS = 13;
  Chunk<16> nibbles, uppers;
  Chunk<8> multiples;
  unsigned short rest;

  static DEVICE int start(int piece) { return (piece >> 2) * 128 + (piece & 3) * RUN; }

  DEVICE void fetch(const Blocks& from, int piece) {
    const Chunk<16>* block = from.bodies + (piece >> 3) * CHUNKS;
    const int half = piece >> 2 & 1;
    nibbles = block[piece & 7], uppers = block[8 + 2 * half + (piece & 1)];
    multiples = reinterpret_cast<const Chunk<8>*>(block + 12)[half];
    rest = from.rests[piece >> 3];
  }

  DEVICE Run<6> run(int place, int second) const {
    const unsigned four = second ? multiples.words[1] : multiples.words[0];
    const float scale = half_at(rest) * static_cast<signed char>(four >> 8 * (place & 3));
    Run<6> run = {{}, scale, -32 * scale};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run.bytes.words[i] = nibbles.words[i] >> 4 * second & NIBBLES |
                           (uppers.words[i] >> (place & 2) + 4 * second & 3 * EACH_BYTE) << 4;
    return run;
  }
};
