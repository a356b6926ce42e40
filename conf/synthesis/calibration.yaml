# Pixels for compression. Matching the statistics matters more here than a clear class.
defaults:
  - pixels
  - _self_

start: 1.0
window: 0.0
terms:
  statistics: { weight: 60.0 }
  class: { weight: 0.3, margin: 0.0 }
  total_variation: { weight: 2.0 }
  image_norm: { weight: 5.0 }
