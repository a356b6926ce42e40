defaults:
  - /model@_here_: fashion
  - _self_

name: student
pretrained: false
