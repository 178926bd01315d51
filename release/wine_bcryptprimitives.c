/* A substitute for the Windows DLL of this name, which Wine 8 lacks. Python extensions written in Rust import it. */
#include <windows.h>
#include <bcrypt.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T byte_count) {
    return BCRYPT_SUCCESS(BCryptGenRandom(NULL, buffer, (ULONG)byte_count, BCRYPT_USE_SYSTEM_PREFERRED_RNG));
}
