# @package _global_
# A first look at any job, with about a quarter of its work.
# Each task's settings are in conf/pairing/quick-TASK.yaml.
{}
