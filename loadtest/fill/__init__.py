"""The fill test of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023): how full can a GPU cluster get?"""
