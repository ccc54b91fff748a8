/* Implements the API function feed_pixels for a model whose input tensor has a different scale, type or layout
 * (channels first) from the pixel bytes. It converts each byte to pixel_lut[channel][byte], and passes the results to
 * feed_tensor. Both functions return 0 while more input is needed, 1 when the input is complete, and -1 on an error. */

/* The number of converted values that are staged on the stack for one call of feed_tensor. */
#define STAGING_LENGTH 32

static size_t fed_pixel_bytes;

#if CHANNELS_FIRST
#define PLANE_BYTES (PIXEL_BYTES / PIXEL_CHANNELS)

/* Channel 0 is fed as it arrives. The other channels are buffered here until channel 0 is complete. */
static uint8_t buffered_planes[PIXEL_CHANNELS - 1][PLANE_BYTES];

static int feed_buffered_planes(void) {
    int status = 0;
    for (size_t plane = 0; plane < PIXEL_CHANNELS - 1; plane++)
        for (size_t offset = 0; offset < PLANE_BYTES && !status;) {
            pixel_value staging[STAGING_LENGTH];
            size_t staged_count = 0;
            while (staged_count < STAGING_LENGTH && offset < PLANE_BYTES)
                staging[staged_count++] = pixel_lut[plane + 1][buffered_planes[plane][offset++]];
            status = API(feed_tensor)(staging, staged_count * sizeof *staging);
        }
    return status;
}
#endif

int API(feed_pixels)(const uint8_t *pixels, size_t count) {
    if (!count) return !engine_get_input_row();
    if (count > PIXEL_BYTES - fed_pixel_bytes) return -1;
    size_t channel = fed_pixel_bytes % PIXEL_CHANNELS;
#if CHANNELS_FIRST
    size_t position = fed_pixel_bytes / PIXEL_CHANNELS;
#endif
    fed_pixel_bytes += count;
    int status = 0;
    while (count && !status) {
        pixel_value staging[STAGING_LENGTH];
        size_t staged_count = 0;
        for (; count && staged_count < STAGING_LENGTH; count--, pixels++) {
#if CHANNELS_FIRST
            if (channel) buffered_planes[channel - 1][position] = *pixels;
            else staging[staged_count++] = pixel_lut[0][*pixels];
            position += channel == PIXEL_CHANNELS - 1;
#else
            staging[staged_count++] = pixel_lut[channel][*pixels];
#endif
            channel = channel == PIXEL_CHANNELS - 1 ? 0 : channel + 1;
        }
        if (staged_count) status = API(feed_tensor)(staging, staged_count * sizeof *staging);
    }
#if CHANNELS_FIRST
    if (!status && fed_pixel_bytes == PIXEL_BYTES) status = feed_buffered_planes();
#endif
    return status;
}
