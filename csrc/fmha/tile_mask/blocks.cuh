// Some blocks of each row of a block mask: see `Lists` in functions/records.py.
#pragma once

struct BlockLists {
  const int* counts;   // [batch or 1, heads or 1, block_rows]; may be null
  const int* columns;  // and `width` for each
  int width, padding;
};
