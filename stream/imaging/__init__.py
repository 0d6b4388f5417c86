"""Operations on single images: resizing, and PNG, JPEG and delta coding."""
