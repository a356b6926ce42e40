# Images for pruning. They come before the cut, so there is no student to disagree with.
defaults:
  - fields
  - _self_

steps: 24
terms:
  disagreement: { weight: 0.0 }
