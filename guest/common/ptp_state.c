#include "common/ptp_state.h"

#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "common/files.h"

#define PTP_STATE_PATH "/run/rtpart-time/ptp"
constexpr int PTP_STATE_MAX_AGE_S = 30;

const char *ptp_state_read_line(char *text, size_t size)
{
    struct stat file_status;
    if (stat(PTP_STATE_PATH, &file_status) != 0 || time(nullptr) - file_status.st_mtime > PTP_STATE_MAX_AGE_S)
        return "";
    return files_read_text(PTP_STATE_PATH, text, size);
}

bool ptp_state_is_locked(void)
{
    char text[128];
    const char *state = ptp_state_read_line(text, sizeof text);
    return strncmp(state, "SLAVE ", strlen("SLAVE ")) == 0 || strncmp(state, "MASTER ", strlen("MASTER ")) == 0;
}
