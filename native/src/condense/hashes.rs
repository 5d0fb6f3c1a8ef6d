//! Arithmetic on 64-bit hashes.

pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_mul(GOLDEN);
    (value ^ value >> 32).wrapping_mul(GOLDEN)
}

#[inline(always)]
pub fn term(place: u64, spelling: u64) -> u64 {
    mix(spelling.wrapping_add(place.wrapping_mul(GOLDEN)))
}
