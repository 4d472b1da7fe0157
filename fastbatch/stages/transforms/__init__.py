"""torchvision's and PyG's transforms, as steps of the kernels. Neither library is imported."""
