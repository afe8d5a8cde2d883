"""Blockwise access to the input rows, their summary statistics, and subsampling."""
