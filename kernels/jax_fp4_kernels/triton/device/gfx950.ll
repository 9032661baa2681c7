; gfx950's FP4 conversions, whose vector types Triton cannot name. Each function gives the two codes
; in one byte of a word as two bfloat16 values, times their block scale.
;
; An instruction takes its byte as an immediate, so all four are written out. Once a function is
; inlined, the compiler removes the three that are not used.

declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32)
declare <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32, float, i32)
declare float @llvm.amdgcn.cvt.f32.fp8(i32, i32)

; %exponent is the E8M0 scale in a float32's exponent field, which is all that the instruction reads.
define i32 @gfx950_mxfp4_pair(i32 %word, i32 %byte, i32 %exponent) alwaysinline {
  %scale = bitcast i32 %exponent to float
  %of0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 0)
  %of1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 1)
  %of2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 2)
  %of3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 3)
  %odd = trunc i32 %byte to i1
  %upper = icmp ugt i32 %byte, 1
  %low = select i1 %odd, <2 x bfloat> %of1, <2 x bfloat> %of0
  %high = select i1 %odd, <2 x bfloat> %of3, <2 x bfloat> %of2
  %pair = select i1 %upper, <2 x bfloat> %high, <2 x bfloat> %low
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}

; An E4M3 scale has a mantissa, so it takes a multiplication of its own.
define i32 @gfx950_nvfp4_pair(i32 %word, i32 %byte, i32 %e4m3) alwaysinline {
  %of0 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 0)
  %of1 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 1)
  %of2 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 2)
  %of3 = call <2 x float> @llvm.amdgcn.cvt.scalef32.pk.f32.fp4(i32 %word, float 1.0, i32 3)
  %odd = trunc i32 %byte to i1
  %upper = icmp ugt i32 %byte, 1
  %low = select i1 %odd, <2 x float> %of1, <2 x float> %of0
  %high = select i1 %odd, <2 x float> %of3, <2 x float> %of2
  %codes = select i1 %upper, <2 x float> %high, <2 x float> %low
  %scale = call float @llvm.amdgcn.cvt.f32.fp8(i32 %e4m3, i32 0)
  %first = insertelement <2 x float> poison, float %scale, i32 0
  %scales = shufflevector <2 x float> %first, <2 x float> poison, <2 x i32> zeroinitializer
  %values = fmul <2 x float> %codes, %scales
  %pair = fptrunc <2 x float> %values to <2 x bfloat>
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}
