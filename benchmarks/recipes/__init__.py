"""Training jobs as people write them. Each is a function for `--task benchmarks.recipes.FILE:NAME`.

CIFAR-10 is read from the environment variable CIFAR10, which is anything that `--dataset` takes.
Pretrained weights are downloaded from huggingface.co.
"""
