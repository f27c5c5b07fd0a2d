-- Sets the key's value and expiry if they are as expected, and returns 1. An empty value deletes.

local expected_value, expected_expiry, expiry, value = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local found = redis.pcall('GET', KEYS[1])
if type(found) ~= 'string' then
  found = ''
end

-- With no new value only the expiry changes, and only the start of the value is compared.
if not value then
  value, found = found, found:sub(1, #expected_value)
end

if found ~= expected_value or redis.call('PEXPIRETIME', KEYS[1]) ~= tonumber(expected_expiry) then
  return 0
elseif value == '' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], value, 'PXAT', expiry)
end
return 1
