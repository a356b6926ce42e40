# Images for pruning. They come before the cut, so there is no student to disagree with.
defaults:
  - fields
  - _self_

terms:
  disagreement: { weight: 0.0 }
