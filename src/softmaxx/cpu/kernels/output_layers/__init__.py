"""Kernels on whole matrices: sampled scores and their updates, alias tables, trees and distances."""
