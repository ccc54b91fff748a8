"""Operations on single images: decoding, resizing, camera frame conversion and perceptual hashing."""
