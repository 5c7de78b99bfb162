"""A benchmark file in AOCL's format."""

BATCHES = """\
*:bs=3
r n t n r 7 35 66 70 66 40 bias=na,prelu,matrix_add=bf16
c t n p n 19 5 33 33 40 20 zp=vector,gelu_erf,scale=vector,sf_stor_type=bf16
r n n n n 2 40 300 300 40 40 none
bf16s4f32obf16:group_count=2
group_size=2
r t t n r 3 17 45 3 45 17 group_size=8,pre_op_zp=vector,pre_op_scale=vector,pre_op_scale_type=bf16,swish,clip
group_size=1
c n n n p 20 9 11 20 11 20 tanh,sigmoid
r n n n n 4 6 5 5 6 6 f16f16f32of16:matrix_mul,relu,gelu_tanh
r n n n r 4 6 5 5 6 6 s8s8s16os8:none
"""
