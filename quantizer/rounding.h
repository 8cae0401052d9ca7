// Chooses the codes of a panel of weights (see grid.h) on a given grid.
#pragma once

#include <vector>

#include "quantizer/grid.h"

namespace bitfold::quantizer {

// How errors e in one channel's weights add up in its output: e'He, with H the damped covariance of the inputs.
struct Curvature {
  std::vector<int64_t> order;   // the panel's rows, least important first
  std::vector<float> diagonal;  // of H, by panel row
  Matrix factor;                // U'U = H, in `order`
  Matrix hessian;               // H in `order`; needed only by `descend`
  float freedom = 0;            // about how many directions the damping leaves free
};

struct Rounding {
  Grid grid;
  Matrix codes;               // whole numbers, shaped like the panel
  std::vector<float> losses;  // e'He for each channel, where there is a curvature
};

Rounding round_to_nearest(const Matrix& panel, Grid grid, const WeightFormat& format);

// Rounds the most important row first, and makes up for each row's error in those still to come, as GPTQ does.
Rounding round_with_compensation(const Matrix& panel, Grid grid, const WeightFormat& format,
                                 const Curvature& curvature);

// Visits each code once, moving it wherever that lowers the loss. Not for formats with a lane budget.
void descend(const Matrix& panel, const WeightFormat& format, const Curvature& curvature, Rounding& rounding);

// Takes from `other` the channels where it has the smaller loss.
void keep_better(Rounding& best, const Rounding& other);

}  // namespace bitfold::quantizer
